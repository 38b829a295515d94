/* Classic RDMA bugs, one to a function. With BUG=1 in the environment a function has its bug, and without it is its
 * own mended twin. docs/finding-bugs.md says what shows each. */
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>

#include "fixture.h"

#define BUGGY (getenv("BUG") != NULL)
/* What the program's author took for granted. */
#define EXPECT(condition, otherwise) ((condition) ? (void)0 : (fprintf(stderr, "symptom: %s\n", otherwise), exit(3)))
/* A race needs several tries, since the worst case leaves some requests alone. */
#define EACH_ROUND for (int round = 1; round <= 8; round++)

enum { LENGTH = 64, SIGNALED = IBV_SEND_SIGNALED };

/* These are macros, so that each verb is called from the line of the function that has the bug. */
#define SGE(node, at, length) (&(struct ibv_sge){ (uintptr_t)(node)->memory + (at), length, (node)->mr->lkey })
#define TRY_POST(node, id, operation, sge, flags, ...) \
	ibv_post_send((node)->qp, &(struct ibv_send_wr){ .wr_id = id, .sg_list = sge, .num_sge = 1, .opcode = operation, .send_flags = flags, __VA_ARGS__ }, \
		      &(struct ibv_send_wr *){ NULL })
#define POST(...) EQUAL(TRY_POST(__VA_ARGS__), 0)
#define REMOTE(node, at) .wr.rdma = { (uintptr_t)(node)->memory + (at), (node)->mr->rkey }
#define SEND(node, id, at, flags) POST(node, id, IBV_WR_SEND, SGE(node, at, LENGTH), flags)
#define WRITE(node, id, at, peer, to, flags) POST(node, id, IBV_WR_RDMA_WRITE, SGE(node, at, LENGTH), flags, REMOTE(peer, to))
#define READ(node, id, at, peer, from, flags) POST(node, id, IBV_WR_RDMA_READ, SGE(node, at, LENGTH), flags, REMOTE(peer, from))
#define ADD(node, id, at, peer, to) \
	POST(node, id, IBV_WR_ATOMIC_FETCH_AND_ADD, SGE(node, at, 8), SIGNALED, .wr.atomic = { (uintptr_t)(peer)->memory + (to), 1, 0, (peer)->mr->rkey })
#define RECV_WR(id, sge) &(struct ibv_recv_wr){ .wr_id = id, .sg_list = sge, .num_sge = 1 }, &(struct ibv_recv_wr *){ NULL }
#define RECEIVE(node, id, at) EQUAL(ibv_post_recv((node)->qp, RECV_WR(id, SGE(node, at, LENGTH))), 0)

static void fill(struct node *node, int at, int byte)
{
	memset(node->memory + at, byte, LENGTH);
}

static int holds(struct node *node, int at, int byte)
{
	for (int offset = 0; offset < LENGTH; offset++)
		if (((volatile char *)node->memory)[at + offset] != byte)
			return 0;
	return 1;
}

static void await_byte(volatile char *place, int byte)
{
	while (*place != byte)
		sched_yield();
}

static void move_to(struct node *node, enum ibv_qp_state state)
{
	EQUAL(ibv_modify_qp(node->qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE), 0);
}

static void finish(struct node *a, struct node *b)
{
	close_node(a);
	close_node(b);
}

/* A second QP on the same CQ and memory. */
static struct node *sibling(struct node *node, struct node *copy)
{
	*copy = *node;
	create_qp(copy, qp_attributes(copy, IBV_QPT_RC));
	return copy;
}

#define SECOND_PAIR(a, b, a2, b2) struct node copies[2], *a2 = sibling(a, &copies[0]), *b2 = sibling(b, &copies[1]); join(a2, b2)

static void finish_both(struct node *a, struct node *b, struct node *a2, struct node *b2)
{
	EQUAL(ibv_destroy_qp(a2->qp), 0);
	EQUAL(ibv_destroy_qp(b2->qp), 0);
	finish(a, b);
}

#define DATAGRAM_PAIR(a, b, ah) \
	struct node *a = node_with(IBV_QPT_UD), *b = node_with(IBV_QPT_UD); \
	join(a, b); \
	struct ibv_ah_attr host = this_host(a); \
	struct ibv_ah *ah = ibv_create_ah(a->pd, &host)

static void take_event(struct node *node)
{
	struct ibv_cq *cq;
	void *context;
	EQUAL(ibv_get_cq_event(node->channel, &cq, &context), 0);
	ibv_ack_cq_events(cq, 1);
}

/* Queues. */

void cq_too_small(void)
{
	PAIR(a, b);
	EQUAL(ibv_resize_cq(a->cq, BUGGY ? 2 : 8), 0);
	RECEIVE(b, 1, 0);
	for (int id = 1; id <= 7; id++)
		WRITE(a, id, 0, b, 1024, SIGNALED); /* BUG */
	SEND(a, 8, 0, SIGNALED);
	success(b);
	for (int id = 1; id <= 8; id++) {
		/* The program is busy elsewhere until the last completion has come. */
		EXPECT(!readable(a->context->async_fd, id == 1 && BUGGY ? 10000 : 0), "the CQ has failed");
		success(a);
	}
	finish(a, b);
}

void never_signals(void)
{
	PAIR(a, b);
	for (int id = 1; id <= 4 * DEPTH; id++) {
		int flags = !BUGGY && id % DEPTH == 0 ? SIGNALED : 0;
		EXPECT(!TRY_POST(a, id, IBV_WR_RDMA_WRITE, SGE(a, 0, LENGTH), flags, REMOTE(b, 0)), "a post is refused"); /* BUG */
		if (flags)
			success(a);
	}
	finish(a, b);
}

void takes_a_reply_for_a_free_slot(void)
{
	PAIR(a, b);
	EQUAL(ibv_resize_cq(a->cq, 4 * DEPTH), 0);
	for (int id = 1; id <= 2 * DEPTH; id++) {
		RECEIVE(b, id, 0);
		EXPECT(!TRY_POST(a, id, IBV_WR_SEND, SGE(a, 0, LENGTH), SIGNALED), "a post is refused"); /* BUG */
		success(b);
		if (!BUGGY)
			success(a);
	}
	finish(a, b);
}

void fills_the_queue_until_refused(void)
{
	PAIR(a, b);
	int posted = 0;
	while ((BUGGY || posted < DEPTH) && !ibv_post_recv(b->qp, RECV_WR(posted, SGE(b, posted * LENGTH, LENGTH)))) /* BUG */
		posted++;
	EXPECT(posted == DEPTH, "more receives are posted than there are buffers");
	finish(a, b);
}

void inline_room_not_asked_for(void)
{
	struct node *a = open_node(), *b = node_with(IBV_QPT_RC);
	struct ibv_qp_init_attr_ex attributes = qp_attributes(a, IBV_QPT_RC);
	attributes.cap.max_inline_data = BUGGY ? 0 : 16;
	create_qp(a, attributes);
	join(a, b);
	EXPECT(!TRY_POST(a, 1, IBV_WR_RDMA_WRITE, SGE(a, 0, 16), SIGNALED | IBV_SEND_INLINE, REMOTE(b, 0)), "a post is refused"); /* BUG */
	success(a);
	finish(a, b);
}

void more_reads_than_the_peer_allows(void)
{
	PAIR(a, b);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .max_dest_rd_atomic = BUGGY ? 2 : 4 };
	move_to(b, IBV_QPS_SQD);
	EQUAL(ibv_modify_qp(b->qp, &attr, IBV_QP_STATE | IBV_QP_MAX_DEST_RD_ATOMIC), 0); /* BUG */
	for (int id = 0; id < 4; id++)
		READ(a, id, id * LENGTH, b, 0, SIGNALED);
	for (int id = 0; id < 4; id++)
		success(a);
	finish(a, b);
}

void retry_count_out_of_range(void)
{
	PAIR(a, b);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .retry_cnt = BUGGY ? 10 : 7 };
	move_to(a, IBV_QPS_SQD);
	EQUAL(ibv_modify_qp(a->qp, &attr, IBV_QP_STATE | IBV_QP_RETRY_CNT), 0); /* BUG */
	finish(a, b);
}

/* Buffers. */

void reuses_a_send_buffer(void)
{
	PAIR(a, b);
	WRITE(a, 1, 0, b, 0, SIGNALED); /* BUG */
	if (BUGGY)
		fill(a, 0, 2);
	success(a);
	finish(a, b);
}

void takes_unsignaled_for_inline(void)
{
	PAIR(a, b);
	SEND(a, 1, 0, BUGGY ? 0 : IBV_SEND_INLINE); /* BUG */
	fill(a, 0, 2);
	RECEIVE(b, 1, 0);
	success(b);
	WRITE(a, 2, 1024, b, 1024, SIGNALED);
	success(a);
	finish(a, b);
}

void clears_a_posted_receive(void)
{
	PAIR(a, b);
	if (!BUGGY)
		fill(b, 0, ' ');
	RECEIVE(b, 1, 0); /* BUG */
	if (BUGGY)
		fill(b, 0, ' ');
	SEND(a, 1, 0, SIGNALED);
	success(a);
	success(b);
	finish(a, b);
}

void posts_a_receive_twice(void)
{
	PAIR(a, b);
	for (int slot = 0; slot < 4; slot++)
		RECEIVE(b, slot, slot * LENGTH);
	SEND(a, 1, 0, SIGNALED);
	success(a);
	int slot = success(b).wr_id + BUGGY;
	RECEIVE(b, slot, slot * LENGTH); /* BUG */
	finish(a, b);
}

void srq_buffers_overlap(void)
{
	struct node *node = node_with(IBV_QPT_RC);
	struct ibv_srq *srq = ibv_create_srq(node->pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } });
	int length = 40 + LENGTH, stride = BUGGY ? LENGTH : length;
	for (int slot = 0; slot < 4; slot++)
		EQUAL(ibv_post_srq_recv(srq, RECV_WR(slot, SGE(node, slot * stride, length))), 0); /* BUG */
	EQUAL(ibv_destroy_srq(srq), 0);
	close_node(node);
}

void reposts_before_reading(void)
{
	PAIR(a, b);
	fill(a, 0, 1);
	RECEIVE(b, 1, 0);
	SEND(a, 1, 0, SIGNALED);
	success(a);
	success(b);
	if (BUGGY)
		RECEIVE(b, 2, 0); /* BUG */
	EXPECT(holds(b, 0, 1), "the data is wrong");
	finish(a, b);
}

void watches_a_receive_buffer(void)
{
	PAIR(a, b);
	fill(a, 0, 1);
	RECEIVE(b, 1, 0);
	SEND(a, 1, 0, SIGNALED);
	while (BUGGY && !((volatile char *)b->memory)[LENGTH - 1]) /* BUG */
		sched_yield();
	if (!BUGGY)
		success(b);
	EXPECT(holds(b, 0, 1), "the data is wrong");
	success(a);
	finish(a, b);
}

void uses_a_read_before_its_completion(void)
{
	PAIR(a, b);
	fill(b, 0, 1);
	EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
	WRITE(a, 1, 1024, b, 1024, SIGNALED);
	READ(a, 2, 0, b, 0, SIGNALED);
	take_event(a);
	for (int left = BUGGY ? 1 : 2; left > 0; left--) /* BUG */
		success(a);
	EXPECT(holds(a, 0, 1), "the data is wrong");
	finish(a, b);
}

void uses_an_atomic_before_its_completion(void)
{
	PAIR(a, b);
	ADD(a, 1, 0, b, 0);
	if (BUGGY)
		await_byte(b->memory, 1); /* BUG */
	else
		success(a);
	EXPECT(*(volatile uint64_t *)a->memory == 0, "the data is wrong");
	finish(a, b);
}

/* Regions. */

void deregisters_a_posted_receive(void)
{
	PAIR(a, b);
	struct ibv_mr *mr = ibv_reg_mr(b->pd, b->memory, LENGTH, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_sge sge = { (uintptr_t)b->memory, LENGTH, mr->lkey };
	EQUAL(ibv_post_recv(b->qp, RECV_WR(1, &sge)), 0);
	if (!BUGGY) {
		move_to(b, IBV_QPS_ERR);
		completion(b);
	}
	EQUAL(ibv_dereg_mr(mr), 0); /* BUG */
	finish(a, b);
}

void deregisters_a_send_in_flight(void)
{
	PAIR(a, b);
	struct ibv_mr *mr = ibv_reg_mr(a->pd, a->memory, LENGTH, 0);
	struct ibv_sge sge = { (uintptr_t)a->memory, LENGTH, mr->lkey };
	POST(a, 1, IBV_WR_SEND, &sge, SIGNALED);
	if (BUGGY)
		EQUAL(ibv_dereg_mr(mr), 0); /* BUG */
	RECEIVE(b, 1, 0);
	completion(a);
	if (!BUGGY)
		EQUAL(ibv_dereg_mr(mr), 0);
	finish(a, b);
}

void caches_a_registration(void)
{
	PAIR(a, b);
	CHECK(mmap(a->memory, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == a->memory);
	if (!BUGGY) {
		EQUAL(ibv_dereg_mr(a->mr), 0);
		CHECK(a->mr = ibv_reg_mr(a->pd, a->memory, SIZE, ALL_ACCESS));
	}
	WRITE(a, 1, 0, b, 0, SIGNALED); /* BUG */
	success(a);
	finish(a, b);
}

void hands_out_a_key_before_its_bind(void)
{
	PAIR(a, b);
	struct ibv_mw *mw = ibv_alloc_mw(b->pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { .send_flags = SIGNALED, .bind_info = { b->mr, (uintptr_t)b->memory, SIZE, IBV_ACCESS_REMOTE_WRITE } };
	EACH_ROUND {
		EQUAL(ibv_bind_mw(b->qp, mw, &bind), 0); /* BUG */
		if (!BUGGY)
			success(b);
		EXPECT(reach(a, IBV_WR_RDMA_WRITE, b->memory, mw->rkey) == IBV_WC_SUCCESS, "a request fails");
		if (BUGGY)
			success(b);
	}
	EQUAL(ibv_dealloc_mw(mw), 0);
	finish(a, b);
}

/* Order. */

void sends_what_it_reads_without_a_fence(void)
{
	PAIR(a, b);
	fill(b, 0, 1);
	READ(a, 1, 0, b, 0, 0);
	WRITE(a, 2, 0, b, 1024, SIGNALED | (BUGGY ? 0 : IBV_SEND_FENCE)); /* BUG */
	success(a);
	EXPECT(holds(b, 1024, 1), "the data is wrong");
	finish(a, b);
}

void overwrites_what_it_reads_without_a_fence(void)
{
	PAIR(a, b);
	EACH_ROUND {
		fill(a, 1024, round);
		READ(a, 1, 0, b, 0, 0);
		WRITE(a, 2, 1024, b, 0, SIGNALED | (BUGGY ? 0 : IBV_SEND_FENCE)); /* BUG */
		success(a);
		EXPECT(holds(a, 0, round - 1), "the data is wrong");
	}
	finish(a, b);
}

void releases_what_it_reads_without_a_fence(void)
{
	PAIR(a, b);
	EACH_ROUND {
		RECEIVE(b, 1, 1024);
		READ(a, 1, 0, b, 0, 0);
		SEND(a, 2, 1024, SIGNALED | (BUGGY ? 0 : IBV_SEND_FENCE)); /* BUG */
		success(b);
		fill(b, 0, round);
		success(a);
		EXPECT(holds(a, 0, round - 1), "the data is wrong");
	}
	finish(a, b);
}

void signals_on_another_qp(void)
{
	PAIR(a, b);
	SECOND_PAIR(a, b, a2, b2);
	EACH_ROUND {
		fill(a, 0, round);
		RECEIVE(BUGGY ? b2 : b, 1, 1024);
		WRITE(a, 1, 0, b, 0, SIGNALED);
		SEND(BUGGY ? a2 : a, 2, 1024, SIGNALED); /* BUG */
		success(b);
		EXPECT(holds(b, 0, round), "the data is wrong");
		success(a);
		success(a);
	}
	finish_both(a, b, a2, b2);
}

void takes_one_completion_for_all_qps(void)
{
	PAIR(a, b);
	SECOND_PAIR(a, b, a2, b2);
	EACH_ROUND {
		WRITE(a, 1, 0, b, 0, SIGNALED);
		WRITE(BUGGY ? a2 : a, 2, 0, b, 1024, SIGNALED);
		EXPECT(success(a).wr_id == 1, "completions come in another order"); /* BUG */
		success(a);
	}
	finish_both(a, b, a2, b2);
}

void expects_its_send_to_complete_before_the_reply(void)
{
	PAIR(a, b);
	EACH_ROUND {
		RECEIVE(a, 2, 1024);
		RECEIVE(b, 1, 1024);
		SEND(a, 1, 0, SIGNALED);
		success(b);
		SEND(b, 2, 0, SIGNALED);
		uint64_t first = success(a).wr_id;
		EXPECT(!BUGGY || first == 1, "completions come in another order"); /* BUG */
		EQUAL(first + success(a).wr_id, 3);
		success(b);
	}
	finish(a, b);
}

void polls_once_after_the_sender_is_done(void)
{
	PAIR(a, b);
	for (int round = 0; round < 24; round++) {
		RECEIVE(b, 1, 0);
		SEND(a, 1, 0, SIGNALED);
		success(a);
		if (BUGGY)
			EXPECT(ibv_poll_cq(b->cq, 1, &(struct ibv_wc){ 0 }) == 1, "a completion is missing"); /* BUG */
		else
			success(b);
	}
	finish(a, b);
}

static void relax(struct node *node)
{
	EQUAL(ibv_dereg_mr(node->mr), 0);
	CHECK(node->mr = ibv_reg_mr(node->pd, node->memory, SIZE, ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING));
}

void watches_the_last_byte_of_a_relaxed_write(void)
{
	PAIR(a, b);
	relax(b);
	EACH_ROUND {
		fill(a, 0, round);
		RECEIVE(b, 1, 1024);
		POST(a, 1, BUGGY ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_WRITE_WITH_IMM, SGE(a, 0, LENGTH), SIGNALED, REMOTE(b, 0));
		if (BUGGY)
			await_byte(b->memory + LENGTH - 1, round); /* BUG */
		else
			success(b);
		EXPECT(holds(b, 0, round), "the data is wrong");
		success(a);
	}
	finish(a, b);
}

void puts_a_flag_in_a_relaxed_region(void)
{
	PAIR(a, b);
	struct ibv_mr *ordered = ibv_reg_mr(b->pd, b->memory + 1024, 8, ALL_ACCESS);
	relax(b);
	EACH_ROUND {
		fill(a, 0, round);
		WRITE(a, 1, 0, b, 0, 0);
		POST(a, 2, IBV_WR_RDMA_WRITE, SGE(a, 0, 8), SIGNALED, .wr.rdma = { (uintptr_t)ordered->addr, (BUGGY ? b->mr : ordered)->rkey }); /* BUG */
		await_byte(b->memory + 1024, round);
		EXPECT(holds(b, 0, round), "the data is wrong");
		success(a);
	}
	EQUAL(ibv_dereg_mr(ordered), 0);
	finish(a, b);
}

static atomic_int is_done;

static void *count_on_the_processor(void *counter)
{
	uintptr_t count = 0;
	for (; !is_done; count++, sched_yield())
		atomic_fetch_add((_Atomic uint64_t *)counter, 1);
	return (void *)count;
}

void mixes_its_atomics_with_the_processors(void)
{
	PAIR(a, b);
	volatile uint64_t *counters = (uint64_t *)b->memory;
	pthread_t thread;
	void *count;
	EQUAL(pthread_create(&thread, NULL, count_on_the_processor, b->memory + (BUGGY ? 0 : 8)), 0); /* BUG */
	for (int round = 0; round < 32; round++) {
		ADD(a, 1, 0, b, 0);
		success(a);
	}
	is_done = 1;
	EQUAL(pthread_join(thread, &count), 0);
	EXPECT(counters[0] + counters[1] == 32 + (uintptr_t)count, "an update is lost");
	finish(a, b);
}

/* Events and first messages. */

void arms_and_does_not_poll_again(void)
{
	PAIR(a, b);
	struct ibv_wc wc;
	EACH_ROUND {
		WRITE(a, 1, 0, b, 0, SIGNALED);
		while (!ibv_poll_cq(a->cq, 1, &wc)) {
			EQUAL(ibv_req_notify_cq(a->cq, 0), 0); /* BUG */
			if (!BUGGY && ibv_poll_cq(a->cq, 1, &wc))
				break;
			while (!readable(a->channel->fd, 300))
				EXPECT(!BUGGY || !ibv_poll_cq(a->cq, 1, &wc), "it sleeps though a completion waits");
			take_event(a);
		}
	}
	finish(a, b);
}

void posts_the_receive_after_the_request(void)
{
	PAIR(a, b);
	move_to(a, IBV_QPS_SQD);
	EQUAL(ibv_modify_qp(a->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_SQD }, IBV_QP_STATE | IBV_QP_RNR_RETRY), 0);
	move_to(a, IBV_QPS_RTS);
	EACH_ROUND {
		if (!BUGGY)
			RECEIVE(b, 1, 0);
		SEND(a, 1, 0, SIGNALED);
		if (BUGGY)
			RECEIVE(b, 1, 0); /* BUG */
		EXPECT(completion(a).status == IBV_WC_SUCCESS, "a request fails");
		success(b);
	}
	finish(a, b);
}

static struct rdma_cm_id *await_cm(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	EQUAL(rdma_get_cm_event(channel, &event), 0);
	EQUAL(event->event, type);
	struct rdma_cm_id *id = event->id;
	EQUAL(rdma_ack_cm_event(event), 0);
	return id;
}

/* Gives an id a QP, a CQ and a region. */
static void equip(struct rdma_cm_id *id, struct node *node)
{
	static char memory[2][LENGTH];
	static int used;
	*node = (struct node){ .memory = memory[used++ % 2], .cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0) };
	struct ibv_qp_init_attr attr = { .send_cq = node->cq, .recv_cq = node->cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	EQUAL(rdma_create_qp(id, NULL, &attr), 0);
	node->qp = id->qp;
	CHECK(node->mr = ibv_reg_mr(id->pd, node->memory, LENGTH, ALL_ACCESS));
}

static void strip(struct rdma_cm_id *id, struct node *node)
{
	rdma_destroy_qp(id);
	EQUAL(ibv_dereg_mr(node->mr), 0);
	EQUAL(ibv_destroy_cq(node->cq), 0);
	EQUAL(rdma_destroy_id(id), 0);
}

void expects_no_message_before_established(void)
{
	struct rdma_event_channel *active = rdma_create_event_channel(), *passive = rdma_create_event_channel();
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(7000), .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_id *listener, *client;
	struct node a[1], b[1];
	EQUAL(rdma_create_id(passive, &listener, NULL, RDMA_PS_TCP), 0);
	EQUAL(rdma_bind_addr(listener, (void *)&address), 0);
	EQUAL(rdma_listen(listener, 1), 0);
	EQUAL(rdma_create_id(active, &client, NULL, RDMA_PS_TCP), 0);
	EQUAL(rdma_resolve_addr(client, NULL, (void *)&address, 1000), 0);
	await_cm(active, RDMA_CM_EVENT_ADDR_RESOLVED);
	EQUAL(rdma_resolve_route(client, 1000), 0);
	await_cm(active, RDMA_CM_EVENT_ROUTE_RESOLVED);
	equip(client, a);
	EQUAL(rdma_connect(client, NULL), 0);
	struct rdma_cm_id *server = await_cm(passive, RDMA_CM_EVENT_CONNECT_REQUEST);
	equip(server, b);
	RECEIVE(b, 1, 0);
	EQUAL(rdma_accept(server, NULL), 0);
	await_cm(active, RDMA_CM_EVENT_ESTABLISHED);
	SEND(a, 1, 0, SIGNALED);
	success(b);
	EXPECT(!BUGGY || readable(passive->fd, 0), "a message comes before its connection"); /* BUG */
	await_cm(passive, RDMA_CM_EVENT_ESTABLISHED);
	success(a);
	strip(client, a);
	strip(server, b);
	EQUAL(rdma_destroy_id(listener), 0);
	rdma_destroy_event_channel(active);
	rdma_destroy_event_channel(passive);
}

/* Datagrams. */

void datagram_longer_than_the_mtu(void)
{
	DATAGRAM_PAIR(a, b, ah);
	POST(a, 1, IBV_WR_SEND, SGE(a, 0, BUGGY ? 4096 + 40 : 4096), SIGNALED, .wr.ud = { ah, b->qp->qp_num, QKEY }); /* BUG */
	success(a);
	EQUAL(ibv_destroy_ah(ah), 0);
	finish(a, b);
}

void no_room_for_the_grh(void)
{
	DATAGRAM_PAIR(a, b, ah);
	EQUAL(ibv_post_recv(b->qp, RECV_WR(1, SGE(b, 0, BUGGY ? LENGTH : 40 + LENGTH))), 0); /* BUG */
	POST(a, 1, IBV_WR_SEND, SGE(a, 0, LENGTH), SIGNALED, .wr.ud = { ah, b->qp->qp_num, QKEY });
	success(a);
	EXPECT(completion(b).status == IBV_WC_SUCCESS, "a request fails");
	EQUAL(ibv_destroy_ah(ah), 0);
	finish(a, b);
}

/* Failure and teardown. */

void goes_by_the_opcode_of_a_failure(void)
{
	PAIR(a, b);
	RECEIVE(b, 1, 0);
	move_to(b, IBV_QPS_ERR);
	struct ibv_wc wc = completion(b);
	EXPECT(BUGGY ? wc.opcode & IBV_WC_RECV : wc.wr_id == 1, "a receive is taken for a send"); /* BUG */
	finish(a, b);
}

void goes_by_the_length_of_a_failure(void)
{
	PAIR(a, b);
	RECEIVE(b, 1, 0);
	move_to(b, IBV_QPS_ERR);
	struct ibv_wc wc = completion(b);
	uint32_t received = BUGGY || wc.status == IBV_WC_SUCCESS ? wc.byte_len : 0; /* BUG */
	EXPECT(received <= LENGTH, "a length is out of range");
	finish(a, b);
}

void drains_until_the_cq_is_empty(void)
{
	PAIR(a, b);
	struct ibv_wc wc;
	int returned = 0;
	for (int slot = 0; slot < 8; slot++)
		RECEIVE(b, slot, slot * LENGTH);
	move_to(b, IBV_QPS_ERR);
	for (int count = 1; BUGGY ? count : returned < 8; returned += count) /* BUG */
		count = ibv_poll_cq(b->cq, 1, &wc);
	EXPECT(returned == 8, "a completion is missing");
	finish(a, b);
}

void drains_only_the_send_queue(void)
{
	PAIR(a, b);
	int returned = 0;
	for (int slot = 0; slot < 8; slot++)
		RECEIVE(b, slot, slot * LENGTH);
	move_to(b, IBV_QPS_ERR);
	SEND(b, 100, 1024, SIGNALED);
	if (!BUGGY)
		RECEIVE(b, 100, 2048);
	for (int markers = BUGGY ? 1 : 2; markers > 0;) /* BUG */
		completion(b).wr_id == 100 ? markers-- : returned++;
	EXPECT(returned == 8, "a completion is missing");
	finish(a, b);
}

void disconnects_before_its_last_send_completes(void)
{
	PAIR(a, b);
	RECEIVE(b, 1, 0);
	SEND(a, 1, 0, SIGNALED);
	if (!BUGGY)
		success(a);
	move_to(a, IBV_QPS_ERR); /* BUG */
	if (BUGGY)
		completion(a);
	/* On loopback, a message that has left is in the receiver's socket before this one. */
	SECOND_PAIR(a, b, a2, b2);
	WRITE(a2, 2, 1024, b, 1024, SIGNALED);
	success(a);
	move_to(b, IBV_QPS_ERR);
	EXPECT(completion(b).status == IBV_WC_SUCCESS, "the last message is lost");
	finish_both(a, b, a2, b2);
}

void polls_after_destroying_the_qp(void)
{
	PAIR(a, b);
	EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
	WRITE(a, 1, 0, b, 0, SIGNALED);
	take_event(a);
	if (!BUGGY)
		success(a);
	EQUAL(ibv_destroy_qp(a->qp), 0);
	if (BUGGY)
		EQUAL(ibv_poll_cq(a->cq, 1, &(struct ibv_wc){ 0 }), 1); /* BUG */
	create_qp(a, qp_attributes(a, IBV_QPT_RC));
	finish(a, b);
}

void never_cleans_up(void)
{
	PAIR(a, b); /* BUG */
	if (!BUGGY)
		finish(a, b);
}
