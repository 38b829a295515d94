/* Verbs in a process that runs out of address space. */
#include "fixture.h"
#include <sys/resource.h>

enum { MOST = 1 << 20 };

static void leave_room(long bytes)
{
	long pages;
	FILE *statm = fopen("/proc/self/statm", "r");
	EQUAL(fscanf(statm, "%ld", &pages), 1);
	fclose(statm);
	EQUAL(setrlimit(RLIMIT_AS, &(struct rlimit){ pages * getpagesize() + bytes, RLIM_INFINITY }), 0);
}

static void lift_limit(void)
{
	EQUAL(setrlimit(RLIMIT_AS, &(struct rlimit){ RLIM_INFINITY, RLIM_INFINITY }), 0);
}

static void *make(struct node *node, int kind)
{
	struct ibv_qp_init_attr_ex attributes = qp_attributes(node, IBV_QPT_RC);
	struct ibv_ah_attr path = this_host(node);
	switch (kind) {
	case 0: return ibv_create_qp_ex(node->context, &attributes);
	case 1: return ibv_reg_mr(node->pd, node->memory, SIZE, ALL_ACCESS);
	case 2: return ibv_create_cq(node->context, MOST, NULL, NULL, 0);
	case 3: return ibv_create_srq(node->pd, &(struct ibv_srq_init_attr){ .attr = { MOST, 1, 0 } });
	case 4: return ibv_create_ah(node->pd, &path);
	case 5: return ibv_alloc_mw(node->pd, IBV_MW_TYPE_2);
	case 6: return ibv_alloc_td(node->context, &(struct ibv_td_init_attr){ 0 });
	default: return ibv_alloc_pd(node->context);
	}
}

void objects_are_refused_and_traffic_goes_on(void)
{
	PAIR(a, b);
	exchange(a, b);
	for (int kind = 0; kind < 8; kind++) {
		int made = 0;
		CHECK(make(a, kind));
		leave_room(8 << 20);
		while (make(a, kind))
			made++;
		EQUAL(errno, ENOMEM);
		CHECK(made > 10 && made < MOST / 2);
		exchange(a, b);
		lift_limit();
		CHECK(make(a, kind));
	}
}

static int post_number(struct node *node, int kind, uint64_t wr_id)
{
	if (kind == 0)
		return ibv_post_recv(node->qp, &(struct ibv_recv_wr){ .wr_id = wr_id }, &(struct ibv_recv_wr *){ 0 });
	if (kind == 1)
		return post(node, (struct ibv_send_wr){ .wr_id = wr_id, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE }, 64);
	/* A batch is posted whole or not at all, so each has two requests with one number. */
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(node->qp);
	ibv_wr_start(qp);
	for (int request = 0; request < 2; request++) {
		qp->wr_id = wr_id, qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(qp);
		ibv_wr_set_sge(qp, node->mr->lkey, (uintptr_t)node->memory, 8);
	}
	return ibv_wr_complete(qp);
}

/* The completions take far more memory than their requests, and by then the program has taken all that was left. */
void what_was_posted_before_memory_ran_out_completes(void)
{
	for (int kind = 0; kind < 3; kind++) {
		struct node *node = open_node(), *peer = node_with(IBV_QPT_RC);
		struct ibv_qp_init_attr_ex attributes = qp_attributes(node, IBV_QPT_RC);
		attributes.cap.max_send_wr = attributes.cap.max_recv_wr = MOST;
		attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, attributes.send_ops_flags = IBV_QP_EX_WITH_SEND;
		create_qp(node, attributes);
		join(node, peer);
		leave_room(64 << 20);
		int posted = 0, error, each = kind == 2 ? 2 : 1;
		while (!(error = post_number(node, kind, posted)))
			posted++;
		EQUAL(error, ENOMEM);
		CHECK(posted > 1000 && posted < MOST / 2);
		leave_room(0);
		EQUAL(ibv_modify_qp(node->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE), 0);
		for (int index = 0; index < posted * each; index++)
			EQUAL(completion(node).wr_id, index / each);
		EQUAL(ibv_poll_cq(node->cq, 1, &(struct ibv_wc){ 0 }), 0);
		EQUAL(post_number(node, kind, 7), 0);
		EQUAL(completion(node).wr_id, 7);
		close_node(node);
		close_node(peer);
		lift_limit();
	}
}

void a_device_that_cannot_start_is_refused(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = NULL;
	for (long room = 0; !context; room += 1 << 20) {
		leave_room(room);
		context = ibv_open_device(*devices);
		CHECK(context ? room > 0 : errno == ENOMEM);
		lift_limit();
	}
}
