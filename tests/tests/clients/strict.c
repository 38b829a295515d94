/* Programs that get away with it on a default device, and not under --strict. */
#include <malloc.h>

#include "fixture.h"

static void name(struct node *node)
{
	printf("%#08x", node->qp->qp_num);
}

static int write_to(struct node *from, struct node *to, uint64_t wr_id, int flags)
{
	struct ibv_sge sge = span(from, 64);
	struct ibv_send_wr *bad, wr = {
		.wr_id = wr_id, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = flags,
		.wr.rdma = { (uintptr_t)to->memory, to->mr->rkey },
	};
	return ibv_post_send(from->qp, &wr, &bad);
}

static enum ibv_event_type next_event(struct node *node)
{
	struct ibv_async_event event;
	EQUAL(ibv_get_async_event(node->context, &event), 0);
	ibv_ack_async_event(&event);
	return event.event_type;
}

void overrun(void)
{
	PAIR(a, b);
	name(a);
	EQUAL(ibv_resize_cq(a->cq, 2), 0);
	for (int wr_id = 1; wr_id <= 3; wr_id++)
		EQUAL(write_to(a, b, wr_id, IBV_SEND_SIGNALED), 0);
	EQUAL(next_event(a), IBV_EVENT_CQ_ERR);
	EQUAL(next_event(a), IBV_EVENT_QP_FATAL);
	struct ibv_qp_attr attr;
	EQUAL(ibv_query_qp(a->qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }), 0);
	EQUAL(attr.qp_state, IBV_QPS_ERR);
	close_node(a);
	close_node(b);
}

void slots(void)
{
	PAIR(a, b);
	EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
	for (int wr_id = 1; wr_id <= DEPTH; wr_id++)
		EQUAL(write_to(a, b, wr_id, wr_id == DEPTH ? IBV_SEND_SIGNALED : 0), 0);
	/* All have finished, and the last one's completion waits. */
	EQUAL(readable(a->channel->fd, -1), 1);
	EQUAL(write_to(a, b, 0, 0), ENOMEM);
	EQUAL(success(a).wr_id, DEPTH);
	for (int wr_id = 1; wr_id <= DEPTH; wr_id++)
		EQUAL(write_to(a, b, wr_id, IBV_SEND_SIGNALED), 0);
	for (int wr_id = 1; wr_id <= DEPTH; wr_id++)
		success(a);
	close_node(a);
	close_node(b);
}

void unsignaled(void)
{
	PAIR(a, b);
	name(a);
	for (int wr_id = 1; wr_id <= DEPTH; wr_id++)
		EQUAL(write_to(a, b, wr_id, 0), 0);
	EQUAL(write_to(a, b, 77, IBV_SEND_SIGNALED), ENOMEM);

	/* A reset gives the slots back. */
	struct ibv_qp_attr reset = { .qp_state = IBV_QPS_RESET };
	EQUAL(ibv_modify_qp(a->qp, &reset, IBV_QP_STATE), 0);
	EQUAL(ibv_modify_qp(b->qp, &reset, IBV_QP_STATE), 0);
	join(a, b);
	for (int wr_id = 1; wr_id <= DEPTH; wr_id++)
		EQUAL(write_to(a, b, wr_id, 0), 0);
	close_node(a);
	close_node(b);
}

void changed(void)
{
	PAIR(a, b);
	name(a);
	EQUAL(write_to(a, b, 77, IBV_SEND_SIGNALED), 0);
	a->memory[5]++;
	success(a);
	close_node(a);
	close_node(b);
}

void deregistered(void)
{
	PAIR(a, b);
	name(a);
	struct ibv_mr *mr = ibv_reg_mr(a->pd, a->memory, SIZE, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_sge sge = { (uintptr_t)a->memory, SIZE, mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = 77, .sg_list = &sge, .num_sge = 1 }, *bad;
	EQUAL(ibv_post_recv(a->qp, &wr, &bad), 0);
	EQUAL(ibv_dereg_mr(mr), 0);
	close_node(a);
	close_node(b);
}

void too_long(void)
{
	struct node *a = node_with(IBV_QPT_UD), *b = node_with(IBV_QPT_UD);
	join(a, b);
	struct ibv_ah_attr host = this_host(a);
	struct ibv_ah *ah = ibv_create_ah(a->pd, &host);
	struct ibv_sge sge = span(b, 10);
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	EQUAL(ibv_post_recv(b->qp, &wr, &bad), 0);
	EQUAL(post(a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { ah, b->qp->qp_num, QKEY } }, 64), 0);
	EQUAL(completion(b).status, IBV_WC_LOC_LEN_ERR);
	EQUAL(ibv_destroy_ah(ah), 0);
	close_node(a);
	close_node(b);
}

void leaked(void)
{
	name(node_with(IBV_QPT_RC));
}

void limits(void)
{
	struct node *node = node_with(IBV_QPT_RC);
	struct ibv_device_attr device;
	EQUAL(ibv_query_device(node->context, &device), 0);
	EQUAL(device.max_qp_wr, 32768);
	EQUAL(device.max_qp_rd_atom, 16);
	struct ibv_qp_init_attr_ex attributes = qp_attributes(node, IBV_QPT_RC);
	attributes.cap.max_send_wr = device.max_qp_wr + 1;
	REFUSED(ibv_create_qp_ex(node->context, &attributes), EINVAL);
	close_node(node);
}

enum { MIB = 1 << 20 };

static void register_twice(int access)
{
	struct node *node = node_with(IBV_QPT_RC);
	char *memory = map(MIB, PROT_READ | PROT_WRITE);
	/* Neither what has been deregistered counts, nor the old self of a region. */
	struct ibv_mr *first = ibv_reg_mr(node->pd, memory, MIB, 0);
	EQUAL(ibv_dereg_mr(first), 0);
	CHECK(first = ibv_reg_mr(node->pd, memory, MIB, 0));
	EQUAL(ibv_rereg_mr(first, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE), 0);
	EQUAL(ibv_dereg_mr(ibv_reg_mr(node->pd, memory, MIB, access)), 0);
	EQUAL(ibv_dereg_mr(first), 0);
	close_node(node);
}

void pinned_twice(void)
{
	register_twice(0);
}

void pinned_once(void)
{
	register_twice(IBV_ACCESS_ON_DEMAND);
}

/* Writes into a region of the peer's after `meanwhile`. */
static void write_after(void (*meanwhile)(struct node *, char *), enum ibv_wc_status status)
{
	PAIR(a, b);
	char *memory = map(SIZE, PROT_READ | PROT_WRITE);
	struct ibv_mr *mr = ibv_reg_mr(b->pd, memory, SIZE, ALL_ACCESS);
	meanwhile(b, memory);
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, memory + SIZE / 2, mr->rkey), status);
	EQUAL(ibv_dereg_mr(mr), 0);
	close_node(a);
	close_node(b);
}

#define WRITE_AFTER(name, status, steps) \
	static void before_##name(struct node *node, char *memory) { (void)node; steps; } \
	void name(void) { write_after(before_##name, status); }
#define REMAP(length) CHECK(mmap(memory, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == memory)

static struct ibv_mr *register_again(struct node *node, char *memory)
{
	return ibv_reg_mr(node->pd, memory, SIZE, ALL_ACCESS);
}

WRITE_AFTER(unmapped, IBV_WC_REM_ACCESS_ERR, EQUAL(munmap(memory + SIZE / 2, SIZE / 4), 0))
WRITE_AFTER(remapped, IBV_WC_REM_ACCESS_ERR, REMAP(SIZE))
WRITE_AFTER(remapped_and_registered, IBV_WC_REM_ACCESS_ERR, REMAP(SIZE); ibv_dereg_mr(register_again(node, memory)))
WRITE_AFTER(discarded, IBV_WC_SUCCESS, EQUAL(madvise(memory, SIZE, MADV_DONTNEED), 0))
WRITE_AFTER(not_discarded, IBV_WC_SUCCESS, EQUAL(madvise(memory + 1, SIZE - 1, MADV_DONTNEED), -1))
WRITE_AFTER(remapped_elsewhere, IBV_WC_SUCCESS, REMAP(SIZE / 2))
WRITE_AFTER(overlapped, IBV_WC_SUCCESS, ibv_dereg_mr(register_again(node, memory)))
WRITE_AFTER(locked_and_unlocked, IBV_WC_SUCCESS, EQUAL(mlock(memory, SIZE), 0); EQUAL(munlock(memory, SIZE), 0))
WRITE_AFTER(forked, IBV_WC_SUCCESS, (void)memory; fork() ? (void)wait(NULL) : _exit(0))

/* What a registration cache gets wrong. */
void freed_and_allocated_again(void)
{
	PAIR(a, b);
	EQUAL(mallopt(M_MMAP_THRESHOLD, MIB / 4), 1);
	char *memory = malloc(MIB / 2);
	struct ibv_mr *mr = ibv_reg_mr(b->pd, memory, MIB / 2, ALL_ACCESS);
	free(memory);
	CHECK((memory = malloc(MIB / 2)) == mr->addr);
	EQUAL(reach(a, IBV_WR_RDMA_READ, memory, mr->rkey), IBV_WC_REM_ACCESS_ERR);
	EQUAL(ibv_dereg_mr(mr), 0);
	close_node(a);
	close_node(b);
}

/* The requester may have 4 in flight, and the responder allows 2. */
static void read_in_bursts(int burst, int flags)
{
	PAIR(a, b);
	name(b);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .max_dest_rd_atomic = 2 };
	EQUAL(ibv_modify_qp(b->qp, &attr, IBV_QP_STATE), 0);
	EQUAL(ibv_modify_qp(b->qp, &attr, IBV_QP_STATE | IBV_QP_MAX_DEST_RD_ATOMIC), 0);
	struct ibv_send_wr read = { .opcode = IBV_WR_RDMA_READ, .send_flags = flags, .wr.rdma = { (uintptr_t)b->memory, b->mr->rkey } };
	for (int round = 0; round < 3; round++) {
		for (int posted = 0; posted < burst; posted++)
			EQUAL(post(a, read, SIZE), 0);
		for (int polled = 0; polled < burst; polled++)
			success(a);
	}
	close_node(a);
	close_node(b);
}

void three_reads(void)
{
	read_in_bursts(3, 0);
}

void two_reads(void)
{
	read_in_bursts(2, 0);
}

void fenced_reads(void)
{
	read_in_bursts(8, IBV_SEND_FENCE);
}

static void send_datagram(uint32_t length)
{
	struct node *node = node_with(IBV_QPT_UD);
	name(node);
	connect_to(node, 0);
	struct ibv_ah_attr host = this_host(node);
	struct ibv_ah *ah = ibv_create_ah(node->pd, &host);
	EQUAL(post(node, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { ah, node->qp->qp_num, QKEY } }, length), 0);
	success(node);
	EQUAL(ibv_destroy_ah(ah), 0);
	close_node(node);
}

void over_the_mtu(void)
{
	send_datagram(4097);
}

void of_the_mtu(void)
{
	send_datagram(4096);
}

void clamped(void)
{
	retry_count = 8;
	struct node *node = node_with(IBV_QPT_RC);
	name(node);
	connect_to(node, node->qp->qp_num);
	close_node(node);
}

void polled_after_destroy(void)
{
	PAIR(a, b);
	name(a);
	EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
	EQUAL(write_to(a, b, 77, IBV_SEND_SIGNALED), 0);
	EQUAL(readable(a->channel->fd, -1), 1);
	EQUAL(ibv_destroy_qp(a->qp), 0);
	EQUAL(success(a).wr_id, 77);
	create_qp(a, qp_attributes(a, IBV_QPT_RC));
	close_node(a);
	close_node(b);
}

static void transfer(struct node *a, struct node *b, enum ibv_wr_opcode opcode, int flags)
{
	EQUAL(post(a, (struct ibv_send_wr){ .wr_id = 77, .opcode = opcode, .send_flags = flags, .wr.rdma = { (uintptr_t)b->memory, b->mr->rkey } }, 64), 0);
}

static void forward(int flags)
{
	PAIR(a, b);
	name(a);
	memset(b->memory, 'x', 64);
	transfer(a, b, IBV_WR_RDMA_READ, 0);
	transfer(a, b, IBV_WR_RDMA_WRITE, flags);
	success(a);
	success(a);
	close_node(a);
	close_node(b);
}

void forwarded_with_a_fence(void)
{
	forward(IBV_SEND_FENCE);
}

void forwarded_without_a_fence(void)
{
	forward(0);
}

/* The device itself changes a send buffer and a posted receive buffer. */
void changed_by_the_peer(void)
{
	PAIR(a, b);
	memset(b->memory, 'x', 64);
	post_receive(b);
	post_send(a, 0);
	success(b);
	memset(b->memory, 'y', 64);
	post_receive(a);
	transfer(b, a, IBV_WR_RDMA_WRITE, 0);
	post_send(b, 0);
	for (int count = 0; count < 2; count++) {
		success(a);
		success(b);
	}
	close_node(a);
	close_node(b);
}

void receive_changed(void)
{
	PAIR(a, b);
	name(b);
	post_receive(b);
	b->memory[SIZE - 1] = 1;
	post_send(a, 0);
	success(a);
	success(b);
	close_node(a);
	close_node(b);
}

/* Posts receives of two entries, of which the first is always the same. */
static void receive_at(int total, int step, int wr_id_step)
{
	PAIR(a, b);
	name(b);
	for (int count = 0; count < total; count++) {
		struct ibv_sge sges[] = { span(b, 40), { (uintptr_t)b->memory + 64 + count * step, 64, b->mr->lkey } };
		struct ibv_recv_wr wr = { .wr_id = count * wr_id_step, .sg_list = sges, .num_sge = 2 }, *bad;
		EQUAL(ibv_post_recv(b->qp, &wr, &bad), 0);
	}
	close_node(a);
	close_node(b);
}

void posted_twice(void)
{
	receive_at(3, 0, 1);
}

void posted_as_a_sink(void)
{
	receive_at(3, 0, 0);
}

void posted_twice_with_one_wr_id(void)
{
	receive_at(2, 0, 0);
}

void posted_with_a_shared_header(void)
{
	receive_at(3, 64, 1);
}

/* A page that the program has locked refuses to be discarded, whether it is registered or not. */
void locked_by_the_program(void)
{
	PAIR(a, b);
	char *pages = map(3 * SIZE, PROT_READ | PROT_WRITE);
	memset(pages, 42, 3 * SIZE);
	EQUAL(mlock(pages, 2 * SIZE), 0);
	struct ibv_mr *mr = ibv_reg_mr(a->pd, pages + SIZE, 2 * SIZE, 0);
	EQUAL(mlock(pages + 2 * SIZE, SIZE), 0);
	for (int round = 0; round < 2; round++) {
		for (char *page = pages; page < pages + 3 * SIZE; page += SIZE) {
			EQUAL(madvise(page, SIZE, MADV_DONTNEED), -1);
			EQUAL(errno, EINVAL);
			EQUAL(*page, 42);
		}
		if (round == 0)
			EQUAL(ibv_dereg_mr(mr), 0);
	}
	close_node(a);
	close_node(b);
}
