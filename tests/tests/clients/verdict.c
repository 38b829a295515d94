/* Programs for `urxe run` to judge. */
#include <signal.h>

#include "fixture.h"

static void send_and_write(void)
{
	PAIR(a, b);
	for (int sent = 0; sent < 3; sent++)
		exchange(a, b);
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, b->memory, b->mr->rkey), IBV_WC_SUCCESS);
}

/* Three processes, none of which runs an exit handler. */
void in_children(void)
{
	for (int child = 0; child < 2; child++) {
		if (fork() == 0) {
			send_and_write();
			child ? _exit(0) : (void)raise(SIGKILL);
		}
		wait(NULL);
	}
	PAIR(a, b);
	EQUAL(reach(a, IBV_WR_RDMA_READ, b->memory, b->mr->rkey), IBV_WC_SUCCESS);
	_exit(0);
}

/* Opens and closes the device five times, and leaves a receive to be flushed each time. */
void clean(void)
{
	for (int round = 0; round < 5; round++) {
		PAIR(a, b);
		exchange(a, b);
		post_receive(b);
		EQUAL(ibv_modify_qp(b->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE), 0);
		EQUAL(completion(b).status, IBV_WC_WR_FLUSH_ERR);
		close_node(a);
		close_node(b);
	}
}

void only_connecting(void)
{
	PAIR(a, b);
	close_node(a);
	close_node(b);
}

void leaking(void)
{
	send_and_write();
}

void with_a_wrong_key(void)
{
	PAIR(a, b);
	exchange(a, b);
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, b->memory, b->mr->rkey + 1), IBV_WC_REM_ACCESS_ERR);
}

void with_a_small_cq(void)
{
	PAIR(a, b);
	EQUAL(ibv_resize_cq(a->cq, 1), 0);
	for (int sent = 0; sent < 3; sent++) {
		post_receive(b);
		post_send(a, 0);
	}
	/* The ACKs of the three have come before this. */
	post_receive(a);
	for (int received = 0; received < 3; received++)
		success(b);
	post_send(b, 0);
	success(b);
	close_node(a);
	close_node(b);
}

/* A grandchild that has left its session and ignores SIGTERM sends to a peer with no receive. */
void sending_in_vain(void)
{
	if (fork() == 0 && (fork() ? _exit(0), 0 : 1)) {
		setsid();
		signal(SIGTERM, SIG_IGN);
		printf("%d", getpid());
		fflush(stdout);
		PAIR(a, b);
		post_send(a, 0);
		success(a);
	}
	pause();
}

void receiving_in_vain(void)
{
	PAIR(a, b);
	post_receive(b);
	EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
	readable(b->channel->fd, -1);
}

void polling_in_vain(void)
{
	PAIR(a, b);
	post_receive(b);
	while (!ibv_poll_cq(b->cq, 1, &(struct ibv_wc){ 0 }))
		usleep(1000);
}

void pausing_with_receives_posted(void)
{
	PAIR(a, b);
	exchange(a, b);
	post_receive(b);
	usleep(2000000);
	post_send(a, 0);
	success(b);
}

/* A receive is waited for all along, and other work gets done. */
void busy_for_long(void)
{
	PAIR(a, b);
	post_receive(b);
	EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
	for (int round = 0; round < 200; round++) {
		EQUAL(reach(a, IBV_WR_RDMA_WRITE, b->memory, b->mr->rkey), IBV_WC_SUCCESS);
		usleep(10000);
	}
}

/* Sends eight datagrams. Nothing resends those, so the faults' count of drops is the same in each run. */
void with_datagrams(void)
{
	struct node *a = node_with(IBV_QPT_UD);
	connect_to(a, 0);
	struct ibv_ah_attr path = this_host(a);
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(a->pd, &path), a->qp->qp_num, QKEY } };
	for (int sent = 0; sent < 8; sent++) {
		EQUAL(post(a, wr, 64), 0);
		success(a);
	}
}

void idle(void)
{
	open_node();
	puts("ready");
	fflush(stdout);
	pause();
}
