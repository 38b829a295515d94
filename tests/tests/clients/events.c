/* Completion channels and asynchronous events. */
#include <pthread.h>
#include <sys/epoll.h>

#include "fixture.h"

static void take_cq_event(struct node *node)
{
	struct ibv_cq *cq;
	void *cq_context;
	EQUAL(ibv_get_cq_event(node->channel, &cq, &cq_context), 0);
	CHECK(cq == node->cq && cq_context == node);
}

static struct ibv_async_event take_event(struct node *node, enum ibv_event_type type)
{
	struct ibv_async_event event;
	EQUAL(ibv_get_async_event(node->context, &event), 0);
	EQUAL(event.event_type, type);
	return event;
}

void a_channel_is_readable_while_it_holds_an_event(void)
{
	PAIR(a, b);
	int epoll = epoll_create1(0);
	struct epoll_event ready = { .events = EPOLLIN | EPOLLET };
	EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, b->channel->fd, &ready), 0);
	for (int round = 0; round < 3; round++) {
		EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
		EQUAL(readable(b->channel->fd, 0), 0);
		post_receive(b);
		post_send(a, 0);
		EQUAL(epoll_wait(epoll, &ready, 1, -1), 1);
		EQUAL(readable(b->channel->fd, 0), 1);
		take_cq_event(b);
		success(b);
	}
}

void nonblocking_descriptors_say_try_again(void)
{
	struct node *node = open_node();
	EQUAL(fcntl(node->channel->fd, F_SETFL, O_NONBLOCK), 0);
	EQUAL(fcntl(node->context->async_fd, F_SETFL, O_NONBLOCK), 0);
	EQUAL(ibv_get_cq_event(node->channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }), -1);
	EQUAL(errno, EAGAIN);
	EQUAL(ibv_get_async_event(node->context, &(struct ibv_async_event){}), -1);
	EQUAL(errno, EAGAIN);
}

static void do_nothing(int signal)
{
	(void)signal;
}

void a_signal_interrupts_a_wait(void)
{
	struct node *node = open_node();
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = do_nothing }, NULL);
	ualarm(50000, 50000);
	EQUAL(ibv_get_cq_event(node->channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }), -1);
	EQUAL(errno, EINTR);
}

static void *wait_for_ever(void *node)
{
	take_cq_event(node);
	return NULL;
}

void a_waiting_thread_can_be_cancelled(void)
{
	struct node *node = node_with(IBV_QPT_RC);
	pthread_t thread;
	void *outcome;
	EQUAL(pthread_create(&thread, NULL, wait_for_ever, node), 0);
	EQUAL(pthread_cancel(thread), 0);
	EQUAL(pthread_join(thread, &outcome), 0);
	CHECK(outcome == PTHREAD_CANCELED);
	close_node(node);
}

void only_a_solicited_message_wakes_who_asks_for_one(void)
{
	PAIR(a, b);
	EQUAL(ibv_req_notify_cq(b->cq, 1), 0);
	exchange(a, b);
	EQUAL(readable(b->channel->fd, 0), 0);
	post_receive(b);
	post_send(a, IBV_SEND_SOLICITED);
	take_cq_event(b);
}

void an_unread_event_goes_with_its_cq(void)
{
	PAIR(a, b);
	EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
	exchange(a, b);
	EQUAL(readable(b->channel->fd, -1), 1);
	EQUAL(ibv_destroy_qp(b->qp), 0);
	EQUAL(ibv_destroy_cq(b->cq), 0);
	EQUAL(readable(b->channel->fd, 0), 0);
}

/* Starts a destroy call, and checks that it has not returned a little later. */
static pthread_t blocked(void *(*destroy)(void *), void *object)
{
	pthread_t thread;
	struct timespec soon;
	EQUAL(pthread_create(&thread, NULL, destroy, object), 0);
	timespec_get(&soon, TIME_UTC);
	soon.tv_sec += (soon.tv_nsec + 100000000) / 1000000000;
	soon.tv_nsec = (soon.tv_nsec + 100000000) % 1000000000;
	EQUAL(pthread_timedjoin_np(thread, NULL, &soon), ETIMEDOUT);
	return thread;
}

static void *destroy_cq(void *cq)
{
	EQUAL(ibv_destroy_cq(cq), 0);
	return NULL;
}

static void *destroy_qp(void *qp)
{
	EQUAL(ibv_destroy_qp(qp), 0);
	return NULL;
}

void destroying_a_cq_waits_for_its_events_to_be_acknowledged(void)
{
	PAIR(a, b);
	EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
	exchange(a, b);
	take_cq_event(b);
	destroy_qp(b->qp);
	pthread_t thread = blocked(destroy_cq, b->cq);
	ibv_ack_cq_events(b->cq, 1);
	pthread_join(thread, NULL);
}

void destroying_a_qp_waits_for_its_events_to_be_acknowledged(void)
{
	PAIR(a, b);
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, b->memory + SIZE, b->mr->rkey), IBV_WC_REM_ACCESS_ERR);
	struct ibv_async_event event = take_event(b, IBV_EVENT_QP_ACCESS_ERR);
	CHECK(event.element.qp == b->qp);
	EQUAL(readable(a->context->async_fd, 0), 0);
	pthread_t thread = blocked(destroy_qp, b->qp);
	ibv_ack_async_event(&event);
	pthread_join(thread, NULL);
}

void an_srq_reports_its_limit_and_a_qps_last_wqe(void)
{
	struct node *a = node_with(IBV_QPT_RC), *b = open_node();
	struct ibv_qp_init_attr_ex attributes = qp_attributes(b, IBV_QPT_RC);
	struct ibv_srq *srq = ibv_create_srq(b->pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } });
	CHECK(attributes.srq = srq);
	create_qp(b, attributes);
	join(a, b);
	struct ibv_sge sge = span(b, SIZE);
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	for (int i = 0; i < 2; i++)
		EQUAL(ibv_post_srq_recv(srq, &wr, &bad), 0);
	EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 2 }, IBV_SRQ_LIMIT), 0);

	post_send(a, 0);
	CHECK(take_event(b, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
	success(b);
	EQUAL(ibv_modify_qp(b->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE), 0);
	CHECK(take_event(b, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == b->qp);
}

void moderation_holds_an_event_no_longer_than_its_period(void)
{
	PAIR(a, b);
	EQUAL(ibv_modify_cq(b->cq, &(struct ibv_modify_cq_attr){ IBV_CQ_ATTR_MODERATE, { 100, 1000 } }), 0);
	EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
	post_receive(b);
	post_send(a, 0);
	take_cq_event(b);
}
