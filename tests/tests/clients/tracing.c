/* Programs whose bugs urxe is to place. A comment that starts with @ names a line for the tests. */
#include <pthread.h>
#include <rdma/rdma_cma.h>

#include "fixture.h"

/* Macros, so that the verb is called on the line that uses them, however the program is built. */
#define POST(node, ...) \
	ibv_post_send((node)->qp, &(struct ibv_send_wr){ .sg_list = (struct ibv_sge[]){ span(node, 64) }, .num_sge = 1, __VA_ARGS__ }, \
		      &(struct ibv_send_wr *){ 0 })
#define WRITE(from, to, id, flags) \
	EQUAL(POST(from, .wr_id = id, .opcode = IBV_WR_RDMA_WRITE, .send_flags = flags, .wr.rdma = { (uintptr_t)(to)->memory, (to)->mr->rkey }), 0)
#define SEND(node, id) EQUAL(POST(node, .wr_id = id, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED), 0)
#define RECEIVE_WR(node, id) \
	&(struct ibv_recv_wr){ .wr_id = id, .sg_list = (struct ibv_sge[]){ { (uintptr_t)(node)->memory + 64 * (1 + id % 64), 64, (node)->mr->lkey } }, \
			       .num_sge = 1 }, &(struct ibv_recv_wr *){ 0 }
#define RECEIVE(node, id) EQUAL(ibv_post_recv((node)->qp, RECEIVE_WR(node, id)), 0)
#define MOVE(node, state) EQUAL(ibv_modify_qp((node)->qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE), 0)
#define GET_EVENT(node) EQUAL(ibv_get_cq_event((node)->channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }), 0)

/* Returns once the device has finished all that `from` has posted: the answer to a READ comes behind it. */
static void settle(struct node *from, struct node *to)
{
	volatile char *flag = from->memory;
	*flag = 0;
	to->memory[SIZE - 64] = 1;
	EQUAL(POST(from, .wr_id = 999, .opcode = IBV_WR_RDMA_READ, .wr.rdma = { (uintptr_t)to->memory + SIZE - 64, to->mr->rkey }), 0);
	while (!*flag)
		usleep(100);
	/* These take the locks under which the request and its answer are being handled. */
	EQUAL(ibv_query_qp(to->qp, &(struct ibv_qp_attr){ 0 }, 0, &(struct ibv_qp_init_attr){ 0 }), 0);
	EQUAL(ibv_query_qp(from->qp, &(struct ibv_qp_attr){ 0 }, 0, &(struct ibv_qp_init_attr){ 0 }), 0);
}

/* Lets the test look, until it says to go on. */
static void show(const char *what, uint32_t qpn)
{
	printf("%s %#x\n", what, qpn);
	fflush(stdout);
	if (getchar() == EOF)
		_exit(0);
}

void changing_buffers(void)
{
	PAIR(a, b);
	for (int round = 0; round < 12; round++) {
		WRITE(a, b, 100 + round, IBV_SEND_SIGNALED); /* @first post */
		a->memory[0]++;
		while (!ibv_poll_cq(a->cq, 1, &(struct ibv_wc){ 0 })) /* @first poll */
			;
	}
	WRITE(a, b, 7, IBV_SEND_SIGNALED); /* @second post */
	a->memory[0]++;
	success(a);
	close_node(a);
	close_node(b);
}

static void *change_buffers(void *unused)
{
	changing_buffers();
	return unused;
}

void changing_buffers_on_a_small_stack(void)
{
	pthread_attr_t attributes;
	pthread_t thread;
	pthread_attr_init(&attributes);
	long least = sysconf(_SC_THREAD_STACK_MIN);
	EQUAL(pthread_attr_setstacksize(&attributes, least > 32768 ? least : 32768), 0);
	EQUAL(pthread_create(&thread, &attributes, change_buffers, NULL), 0);
	pthread_join(thread, NULL);
}

void changing_a_buffer_with_the_extended_verbs(void)
{
	struct node *a = open_node(), *b = node_with(IBV_QPT_RC);
	struct ibv_cq_ex *cq = ibv_create_cq_ex(a->context, &(struct ibv_cq_init_attr_ex){ .cqe = 4 });
	struct ibv_qp_init_attr_ex attributes = qp_attributes(a, IBV_QPT_RC);
	attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	attributes.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
	attributes.send_cq = ibv_cq_ex_to_cq(cq);
	create_qp(a, attributes);
	join(a, b);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, b->mr->rkey, (uintptr_t)b->memory);
	ibv_wr_set_sge(qp, a->mr->lkey, (uintptr_t)a->memory, 64);
	EQUAL(ibv_wr_complete(qp), 0); /* @extended post */
	a->memory[0]++;
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 })) /* @extended poll */
		;
	_exit(0);
}

void waiting_for_discarded_work(void)
{
	PAIR(a, b);
	RECEIVE(b, 4242);
	EQUAL(ibv_destroy_qp(b->qp), 0); /* @discarded */
	success(b);
}

void waiting_for_unsignaled_work(void)
{
	PAIR(a, b);
	EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
	WRITE(a, b, 5, 0); /* @unsignaled */
	readable(a->channel->fd, -1);
}

void waiting_on_an_overrun_cq(void)
{
	PAIR(a, b);
	EQUAL(ibv_resize_cq(a->cq, 2), 0);
	for (int id = 0; id < 3; id++)
		WRITE(a, b, id, IBV_SEND_SIGNALED); /* @overrun */
	readable(a->context->async_fd, -1);
	for (;;)
		completion(a);
}

void waiting_for_a_refused_post(void)
{
	struct node *a = node_with(IBV_QPT_RC);
	(void)POST(a, .wr_id = 8, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED); /* @refused */
	completion(a);
}

void arming_too_late(void)
{
	PAIR(a, b);
	SEND(a, 1);
	RECEIVE(b, 2);
	success(a);
	settle(b, a);
	EQUAL(ibv_req_notify_cq(b->cq, 0), 0); /* @late */
	GET_EVENT(b);
}

void arming_only_once(void)
{
	PAIR(a, b);
	EQUAL(ibv_req_notify_cq(a->cq, 0), 0); /* @once */
	for (;;) {
		WRITE(a, b, 3, IBV_SEND_SIGNALED);
		GET_EVENT(a);
		success(a);
	}
}

void destroying_a_cq_too_soon(void)
{
	PAIR(a, b);
	EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
	WRITE(a, b, 1, IBV_SEND_SIGNALED);
	GET_EVENT(a);
	success(a);
	EQUAL(ibv_destroy_qp(a->qp), 0);
	EQUAL(ibv_destroy_cq(a->cq), 0); /* @cq unacknowledged */
}

void destroying_an_id_too_soon(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(1), .sin_addr = { htonl(INADDR_LOOPBACK) } };
	EQUAL(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), 0);
	EQUAL(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 1000), 0);
	EQUAL(rdma_get_cm_event(channel, &(struct rdma_cm_event *){ 0 }), 0);
	EQUAL(rdma_destroy_id(id), 0); /* @id unacknowledged */
}

void sending_to_no_receive(void)
{
	PAIR(a, b);
	SEND(a, 6); /* @no receive */
	success(a);
}

/* The program's CQ is armed ahead, and a signaled request has stood for the unsignaled one. */
void resting_with_an_armed_cq(void)
{
	PAIR(a, b);
	WRITE(a, b, 1, 0);
	WRITE(a, b, 2, IBV_SEND_SIGNALED);
	success(a);
	EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
	usleep(1000000);
}

/* The five failures of `shared/field.rs`, each stopped where its user asks what has become of a completion. */

void a_burst_on_a_full_cq_that_is_being_resized(void)
{
	PAIR(a, b);
	EQUAL(ibv_resize_cq(b->cq, 2), 0);
	for (int id = 0; id < 6; id++) {
		RECEIVE(b, id); /* @burst */
		SEND(a, 100 + id);
	}
	settle(a, b);
	EQUAL(ibv_resize_cq(b->cq, 3), 0);
	show("full", b->qp->qp_num);
	for (int id = 0; id < 6; id++)
		success(b);
	show("drained", b->qp->qp_num);
}

void a_scsi_initiator_that_polls_only_when_out_of_buffers(void)
{
	struct node *initiator = open_node(), *target = node_with(IBV_QPT_RC);
	struct ibv_qp_init_attr_ex attributes = qp_attributes(initiator, IBV_QPT_RC);
	attributes.send_cq = ibv_create_cq(initiator->context, 2, NULL, NULL, 0);
	create_qp(initiator, attributes);
	join(initiator, target);
	RECEIVE(target, 1);
	RECEIVE(initiator, 2);
	EQUAL(ibv_poll_cq(attributes.send_cq, 1, &(struct ibv_wc){ 0 }), 0); /* @only poll */
	SEND(initiator, 3);
	success(target);
	SEND(target, 4);
	success(initiator);
	show("replied", initiator->qp->qp_num);
}

void a_target_that_frees_its_qp_on_last_wqe_reached(void)
{
	struct node *initiator = node_with(IBV_QPT_RC), *target = open_node();
	struct ibv_qp_init_attr_ex attributes = qp_attributes(target, IBV_QPT_RC);
	attributes.srq = ibv_create_srq(target->pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } });
	create_qp(target, attributes);
	join(initiator, target);
	for (int id = 1; id <= 2; id++)
		EQUAL(ibv_post_srq_recv(attributes.srq, RECEIVE_WR(target, id)), 0); /* @srq */
	SEND(initiator, 9);
	success(initiator);
	MOVE(target, IBV_QPS_ERR);
	struct ibv_async_event event;
	EQUAL(ibv_get_async_event(target->context, &event), 0);
	ibv_ack_async_event(&event);
	uint32_t qpn = target->qp->qp_num;
	EQUAL(ibv_destroy_qp(target->qp), 0);
	show("freed", qpn);
}

void an_ip_sender_that_signals_one_in_four(void)
{
	struct node *sender = node_with(IBV_QPT_UD);
	connect_to(sender, 0);
	EQUAL(ibv_resize_cq(sender->cq, 1), 0);
	struct ibv_ah_attr path = this_host(sender);
	struct ibv_ah *ah = ibv_create_ah(sender->pd, &path);
	int id = 0;
	while (!POST(sender, .wr_id = id, .opcode = IBV_WR_SEND, .send_flags = id % 4 == 3 ? IBV_SEND_SIGNALED : 0, .wr.ud = { ah, 77, QKEY }))
		id++;
	show("refused", sender->qp->qp_num);
}

void an_nfs_chain_that_is_cut(void)
{
	PAIR(client, server);
	struct ibv_mw *window = ibv_alloc_mw(client->pd, IBV_MW_TYPE_2);
	uint32_t rkey = ibv_inc_rkey(window->rkey);
	struct ibv_mw_bind_info memory = { client->mr, (uintptr_t)client->memory, 64, IBV_ACCESS_REMOTE_READ };
	EQUAL(POST(client, .wr_id = 1, .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED, .bind_mw = { window, rkey, memory }), 0);
	SEND(client, 2);
	EQUAL(POST(client, .wr_id = 3, .opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE, .invalidate_rkey = rkey), 0);
	success(client);
	show("posted", client->qp->qp_num);
	MOVE(client, IBV_QPS_ERR); /* @cut */
	completion(client);
	completion(client);
	show("cut", client->qp->qp_num);
}
