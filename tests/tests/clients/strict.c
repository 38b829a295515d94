/* Programs that get away with it on a default device, and not under --strict. */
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
