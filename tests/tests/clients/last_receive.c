/* A receiver that ends right after its last message. The macro that it is compiled with chooses how. */
#include "fixture.h"
#include <sys/syscall.h>

/* Enough for the receiver to have begun delaying its ACKs. */
enum { EXCHANGES = 64, LAST = 1, AFTER_THE_END };

static void end(void)
{
#if defined(BY_INSTRUCTION) && defined(__x86_64__)
	__asm__ volatile("mov %0, %%eax; syscall" : : "i"(SYS_exit_group), "D"(0) : "rax");
#elif defined(BY_INSTRUCTION) && defined(__aarch64__)
	__asm__ volatile("mov x0, #0; mov x8, %0; svc #0" : : "i"(SYS_exit_group) : "x0", "x8");
#elif defined(BY_INSTRUCTION) || defined(BY_SYSCALL)
	syscall(SYS_exit_group, 0);
#endif
	_exit(0);
}

static struct node *meet(int socket)
{
	struct node *node = node_with(IBV_QPT_RC);
	uint32_t peer;
	CHECK(write(socket, &node->qp->qp_num, 4) == 4 && read(socket, &peer, 4) == 4);
	connect_to(node, peer);
	post_receive(node);
	CHECK(write(socket, &peer, 4) == 4 && read(socket, &peer, 4) == 4);
	return node;
}

static void send_unsignaled(struct node *node, uint64_t id)
{
	struct ibv_send_wr wr = { .wr_id = id, .opcode = IBV_WR_SEND }, *bad;
	EQUAL(ibv_post_send(node->qp, &wr, &bad), 0);
}

/* A signaled send now and then frees the queue. */
static void send_message(struct node *node, int count)
{
	count % (DEPTH / 2) ? send_unsignaled(node, 0) : post_send(node, 0);
}

static void receive_message(struct node *node)
{
	while (success(node).opcode != IBV_WC_RECV)
		;
}

void the_last_message_is_acknowledged(void)
{
	int sockets[2], status;
	EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
	ack_timeout = 14;
	pid_t receiver = fork();
	struct node *node = meet(sockets[!receiver]);
	for (int count = 0; count < EXCHANGES; count++) {
		if (receiver)
			send_message(node, count);
		receive_message(node);
		post_receive(node);
		if (!receiver)
			send_message(node, count);
	}
	if (!receiver)
		receive_message(node), end();
	send_unsignaled(node, LAST);
	CHECK(waitpid(receiver, &status, 0) == receiver && !status);

	/* The oldest request that has no ACK is the one that fails. */
	send_unsignaled(node, AFTER_THE_END);
	struct ibv_wc wc;
	while ((wc = completion(node)).status == IBV_WC_SUCCESS)
		;
	EQUAL(wc.wr_id, AFTER_THE_END);
}
