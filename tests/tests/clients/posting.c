/* Posting and polling, by both interfaces. */
#include "fixture.h"

void bad_wr_is_the_first_request_not_posted(void)
{
	PAIR(a, b);
	struct ibv_send_wr sends[3] = {}, *bad_send;
	for (int i = 0; i < 3; i++)
		sends[i] = (struct ibv_send_wr){ .wr_id = i, .next = i < 2 ? &sends[i + 1] : NULL, .send_flags = IBV_SEND_SIGNALED };
	sends[1].opcode = 99;
	EQUAL(ibv_post_send(a->qp, sends, &bad_send), EINVAL);
	CHECK(bad_send == &sends[1]);
	EQUAL(success(a).wr_id, 0);
	EQUAL(ibv_post_send(a->qp, &sends[2], &bad_send), 0);
	EQUAL(success(a).wr_id, 2);

	struct ibv_recv_wr receives[DEPTH + 2] = {}, *bad_receive;
	for (int i = 0; i <= DEPTH; i++)
		receives[i].next = &receives[i + 1];
	EQUAL(ibv_post_recv(b->qp, receives, &bad_receive), ENOMEM);
	CHECK(bad_receive == &receives[DEPTH]);
}

void immediate_data_keeps_its_byte_order(void)
{
	PAIR(a, b);
	post_receive(b);
	EQUAL(post(a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(0x01020304) }, 0), 0);
	struct ibv_wc wc = success(b);
	CHECK(wc.opcode == IBV_WC_RECV && wc.wc_flags == IBV_WC_WITH_IMM && wc.qp_num == b->qp->qp_num);
	EQUAL(ntohl(wc.imm_data), 0x01020304);
}

static struct node *extended_node(void)
{
	struct node *node = open_node();
	struct ibv_qp_init_attr_ex attributes = qp_attributes(node, IBV_QPT_RC);
	attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	attributes.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE;
	create_qp(node, attributes);
	return node;
}

static void begin_writes(struct node *from, struct node *to, int count, uint64_t wr_id)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(from->qp);
	ibv_wr_start(qp);
	for (int i = 0; i < count; i++) {
		qp->wr_id = wr_id + i;
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, to->mr->rkey, (uintptr_t)to->memory);
		ibv_wr_set_sge(qp, from->mr->lkey, (uintptr_t)from->memory, 8);
	}
}

void a_batch_is_posted_whole_or_not_at_all(void)
{
	struct node *a = extended_node(), *b = node_with(IBV_QPT_RC);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);
	CHECK(qp && !ibv_qp_to_qp_ex(b->qp));
	join(a, b);

	begin_writes(a, b, 2, 100);
	ibv_wr_abort(qp);
	begin_writes(a, b, DEPTH + 1, 200);
	EQUAL(ibv_wr_complete(qp), ENOMEM);
	begin_writes(a, b, 2, 300);
	ibv_wr_send(qp);
	ibv_wr_set_inline_data(qp, a->memory, SIZE);
	EQUAL(ibv_wr_complete(qp), EINVAL);

	begin_writes(a, b, DEPTH, 0);
	EQUAL(ibv_wr_complete(qp), 0);
	for (int i = 0; i < DEPTH; i++)
		EQUAL(success(a).wr_id, i);
}

void inline_data_is_copied_by_its_setter(void)
{
	struct node *a = extended_node(), *b = node_with(IBV_QPT_RC);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);
	char text[] = "onetwo";
	join(a, b);
	post_receive(b);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){ { text + 3, 3 }, { text, 3 } });
	memset(text, 0, sizeof(text));
	EQUAL(ibv_wr_complete(qp), 0);
	EQUAL(success(b).byte_len, 6);
	CHECK(!strcmp(b->memory, "twoone"));
}

static uint64_t device_clock(struct node *node)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	EQUAL(ibv_query_rt_values_ex(node->context, &values), 0);
	EQUAL(values.raw_clock.tv_sec, 0);
	return values.raw_clock.tv_nsec;
}

void a_timestamp_lies_between_post_and_poll(void)
{
	struct node *a = open_node(), *b = node_with(IBV_QPT_RC);
	struct ibv_cq_init_attr_ex attributes = { .cqe = 4, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };
	struct ibv_cq_ex *cq = ibv_create_cq_ex(a->context, &attributes);
	CHECK(a->cq = ibv_cq_ex_to_cq(cq));
	create_qp(a, qp_attributes(a, IBV_QPT_RC));
	join(a, b);
	post_receive(b);

	uint64_t before = device_clock(a);
	EQUAL(post(a, (struct ibv_send_wr){ .wr_id = 5, .opcode = IBV_WR_SEND }, 8), 0);
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}) == ENOENT)
		;
	CHECK(cq->wr_id == 5 && cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_SEND);
	uint64_t stamp = ibv_wc_read_completion_ts(cq);
	EQUAL(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
	CHECK(before <= stamp && stamp <= device_clock(a));
}

static uint64_t wall_clock(void)
{
	struct timespec now;
	clock_gettime(CLOCK_REALTIME, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void wall_clock_timestamps_never_go_back(void)
{
	struct node *a = open_node(), *b = node_with(IBV_QPT_RC);
	struct ibv_cq_init_attr_ex attributes = { .cqe = DEPTH, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK };
	struct ibv_cq_ex *cq = ibv_create_cq_ex(a->context, &attributes);
	CHECK(a->cq = ibv_cq_ex_to_cq(cq));
	create_qp(a, qp_attributes(a, IBV_QPT_RC));
	join(a, b);
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)b->memory, b->mr->rkey } };
	uint64_t last = wall_clock() - 1000000000;
	/* The loop goes on past the device's first second, which must not show in `tv_sec`. */
	for (int i = 0; i % DEPTH || device_clock(a) < 1100000000; i++) {
		for (int j = 0; i % DEPTH == 0 && j < DEPTH; j++)
			EQUAL(post(a, write, 8), 0);
		while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}) == ENOENT)
			;
		uint64_t stamp = ibv_wc_read_completion_wallclock_ns(cq);
		ibv_end_poll(cq);
		CHECK(last <= stamp && stamp <= wall_clock());
		last = stamp;
	}
}

static void send_datagram(struct node *node, struct ibv_ah *ah, uint32_t qpn)
{
	CHECK(ah);
	EQUAL(post(node, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { ah, qpn, QKEY } }, 8), 0);
	success(node);
}

void a_datagram_is_answered_through_its_completion(void)
{
	struct node *a = node_with(IBV_QPT_UD), *b = node_with(IBV_QPT_UD);
	struct ibv_ah_attr path = this_host(a);
	join(a, b);
	post_receive(b);
	send_datagram(a, ibv_create_ah(a->pd, &path), b->qp->qp_num);
	struct ibv_wc wc = success(b);
	CHECK(wc.byte_len == 48 && (wc.wc_flags & IBV_WC_GRH) && wc.src_qp == a->qp->qp_num);
	post_receive(a);
	send_datagram(b, ibv_create_ah_from_wc(b->pd, &wc, (struct ibv_grh *)b->memory, 1), wc.src_qp);
	EQUAL(success(a).src_qp, b->qp->qp_num);
}

/* The library's allocator is the program's, so these see all that it allocates. */
extern void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
static _Atomic long allocations;
void *malloc(size_t size) { allocations++; return __libc_malloc(size); }
void *calloc(size_t count, size_t size) { allocations++; return __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { allocations++; return __libc_realloc(old, size); }

void posting_and_polling_do_not_allocate(void)
{
	enum { ROUNDS = 2000 };
	struct node *a = extended_node(), *b = node_with(IBV_QPT_RC);
	join(a, b);
	CHECK(allocations > 2);
	allocations = 0;
	for (int round = 0; round < ROUNDS; round++) {
		exchange(a, b);
		begin_writes(a, b, 1, 0);
		EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(a->qp)), 0);
		success(a);
	}
	/* Buffers grow to their working size, at times that depend on the threads. */
	CHECK(allocations < ROUNDS / 10);
}
