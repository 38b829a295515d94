/* Programs that go wrong, for stat and the log to explain. Each prints its QP numbers, and hangs until its input ends. */
#include <sys/prctl.h>

#include "fixture.h"

static void hang(struct node *a, struct node *b)
{
	printf("%u %u ready\n", a->qp->qp_num, b->qp->qp_num);
	fflush(stdout);
	while (getchar() != EOF)
		;
}

static void send_as(struct node *node, uint64_t wr_id)
{
	EQUAL(post(node, (struct ibv_send_wr){ .wr_id = wr_id, .opcode = IBV_WR_SEND }, 64), 0);
}

/* Sends 100 to 105 through a CQ of two entries, and 106 to a peer that has no receive for it. */
void on_a_full_cq(void)
{
	PAIR(a, b);
	EQUAL(ibv_resize_cq(a->cq, 2), 0);
	for (int sent = 0; sent < 6; sent++) {
		post_receive(b);
		send_as(a, 100 + sent);
		success(b);
	}
	send_as(a, 106);
	hang(a, b);
}

void on_an_empty_srq(void)
{
	struct node *a = node_with(IBV_QPT_RC), *b = open_node();
	struct ibv_qp_init_attr_ex attributes = qp_attributes(b, IBV_QPT_RC);
	CHECK(attributes.srq = ibv_create_srq(b->pd, &(struct ibv_srq_init_attr){ .attr = { 5, 1, 0 } }));
	create_qp(b, attributes);
	join(a, b);
	send_as(a, 7);
	hang(a, b);
}

void among_ten_thousand_qps(void)
{
	struct node *idle = open_node();
	for (int made = 2; made < 10000; made++)
		create_qp(idle, qp_attributes(idle, IBV_QPT_UD));
	PAIR(a, b);
	send_as(a, 7);
	hang(a, b);
}

void under_a_name_with_controls(void)
{
	EQUAL(prctl(PR_SET_NAME, "a\033[2J\n\xc2\x9b\xff"), 0);
	PAIR(a, b);
	hang(a, b);
}

void under_a_name_with_quotes(void)
{
	EQUAL(prctl(PR_SET_NAME, "a\"} 1\n\\"), 0);
	PAIR(a, b);
	hang(a, b);
}

static void fail(struct node *node)
{
	EQUAL(ibv_modify_qp(node->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE), 0);
}

void with_a_leaked_cq_and_no_receives(void)
{
	PAIR(gone, peer);
	post_receive(gone);
	fail(gone);
	EQUAL(ibv_destroy_qp(gone->qp), 0);

	struct node *a = node_with(IBV_QPT_UD), *b = node_with(IBV_QPT_UD);
	join(a, b);
	struct ibv_ah_attr host = this_host(a);
	struct ibv_ah *ah = ibv_create_ah(a->pd, &host);
	EQUAL(post(a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { ah, b->qp->qp_num, QKEY } }, 64), 0);
	success(a);
	hang(a, b);
}

void with_many_flushes(void)
{
	PAIR(a, b);
	for (int index = 0; index < 256; index++)
		ibv_query_gid_ex(a->context, 1, index, &(struct ibv_gid_entry){ 0 }, 0);
	for (int posted = 0; posted < DEPTH; posted++)
		post_receive(a);
	EQUAL(ibv_post_recv(a->qp, &(struct ibv_recv_wr){ 0 }, &(struct ibv_recv_wr *){ NULL }), ENOMEM);
	fail(a);
	for (int round = 0; round < 100; round++) {
		EQUAL(completion(a).status, IBV_WC_WR_FLUSH_ERR);
		post_receive(a);
		if (round == 0)
			for (int rest = 1; rest < DEPTH; rest++)
				completion(a);
	}
}

void after_closing_with_a_child_alive(void)
{
	PAIR(a, b);
	int closed[2];
	CHECK(!pipe(closed));
	if (fork() == 0) {
		EQUAL(read(closed[0], &(char){ 0 }, 1), 1);
		hang(a, b);
		return;
	}
	close_node(a);
	close_node(b);
	EQUAL(write(closed[1], "", 1), 1);
	wait(NULL);
}

/* Each step is announced on standard error, where the log goes. */
void with_errors(void)
{
	PAIR(a, b);
	fputs("step: transition\n", stderr);
	CHECK(ibv_modify_qp(a->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, IBV_QP_STATE));
	fputs("step: attribute\n", stderr);
	CHECK(ibv_modify_qp(node_with(IBV_QPT_RC)->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT }, IBV_QP_STATE));
	fputs("step: size\n", stderr);
	CHECK(!ibv_create_cq(a->context, 1 << 30, NULL, NULL, 0));
	fputs("step: busy\n", stderr);
	CHECK(ibv_destroy_cq(a->cq));
	fputs("step: unmapped\n", stderr);
	CHECK(!ibv_reg_mr(a->pd, (void *)4096, 4096, 0));

	fputs("step: bounds\n", stderr);
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, b->memory + SIZE - 1, b->mr->rkey), IBV_WC_REM_ACCESS_ERR);
	fputs("step: flush\n", stderr);
	send_as(a, 55);
	EQUAL(completion(a).status, IBV_WC_WR_FLUSH_ERR);

	PAIR(c, d);
	fputs("step: key\n", stderr);
	c->mr->lkey = 0x1234;
	send_as(c, 66);
	EQUAL(completion(c).status, IBV_WC_LOC_PROT_ERR);

	PAIR(e, f);
	fputs("step: length\n", stderr);
	struct ibv_sge sge = span(f, 10);
	EQUAL(ibv_post_recv(f->qp, &(struct ibv_recv_wr){ .wr_id = 77, .sg_list = &sge, .num_sge = 1 }, &(struct ibv_recv_wr *){ NULL }), 0);
	send_as(e, 78);
	EQUAL(completion(f).status, IBV_WC_LOC_LEN_ERR);
	EQUAL(completion(e).status, IBV_WC_REM_INV_REQ_ERR);
}
