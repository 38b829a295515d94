/* Programs for AddressSanitizer, ThreadSanitizer and valgrind. A faulty one has a comment with its name on the guilty line. */
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <signal.h>

#include "fixture.h"

enum { LENGTH = 100 };

struct buffer {
	char *bytes;
	struct ibv_mr *mr;
};

static struct buffer allocate(struct node *node)
{
	struct buffer buffer = { malloc(LENGTH), NULL };
	CHECK(buffer.mr = ibv_reg_mr(node->pd, buffer.bytes, LENGTH, ALL_ACCESS));
	return buffer;
}

static void release(struct buffer buffer)
{
	EQUAL(ibv_dereg_mr(buffer.mr), 0);
	free(buffer.bytes);
}

static void receive_into(struct node *node, struct ibv_mr *mr, uint64_t wr_id)
{
	struct ibv_sge sge = { (uintptr_t)mr->addr, LENGTH, mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 }, *bad;
	EQUAL(ibv_post_recv(node->qp, &wr, &bad), 0);
}

static void post_with(struct node *node, struct ibv_mr *mr, enum ibv_wr_opcode opcode, int flags, struct node *peer)
{
	struct ibv_sge sge = { (uintptr_t)mr->addr, 64, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags, .wr.rdma = { (uintptr_t)peer->memory, peer->mr->rkey },
	};
	EQUAL(ibv_post_send(node->qp, &wr, &bad), 0);
}

/* Most of each message is never initialised, and the sender reads its buffer while that is posted. */
void messages_of_every_kind(void)
{
	PAIR(a, b);
	for (int round = 0; round < 8; round++) {
		struct buffer from = allocate(a), to = allocate(b), fetched = allocate(a);
		from.bytes[0] = round;
		receive_into(b, to.mr, round);
		post_with(a, from.mr, IBV_WR_SEND, round % 2 ? IBV_SEND_INLINE : 0, b);
		EQUAL(from.bytes[0], round);
		post_with(a, fetched.mr, IBV_WR_RDMA_READ, 0, b);
		post_with(a, fetched.mr, IBV_WR_RDMA_WRITE, IBV_SEND_FENCE | IBV_SEND_SIGNALED, b);
		success(a);
		success(b);
		EQUAL(to.bytes[0], round);
		EQUAL(fetched.bytes[63], 0);
		to.bytes[LENGTH - 1] = 0;
		release(from);
		release(to);
		release(fetched);
	}
	close_node(a);
	close_node(b);
}

void buffers_come_back_by_a_flush_or_a_destroy(void)
{
	PAIR(a, b);
	struct buffer flushed = allocate(a), unpolled = allocate(b), discarded = allocate(b);
	receive_into(a, flushed.mr, 1);
	receive_into(b, unpolled.mr, 1);
	receive_into(b, discarded.mr, 2);
	post_send(a, 0);
	success(a);
	EQUAL(ibv_modify_qp(a->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE), 0);
	completion(a);
	memset(flushed.bytes, 0, LENGTH);
	EQUAL(ibv_destroy_qp(b->qp), 0);
	memset(unpolled.bytes, 0, LENGTH);
	memset(discarded.bytes, 0, LENGTH);
	create_qp(b, qp_attributes(b, IBV_QPT_RC));
	release(flushed);
	release(unpolled);
	release(discarded);
	close_node(a);
	close_node(b);
}

enum { HANDOVERS = 50 };

static void *consume(void *argument)
{
	struct node *node = argument;
	for (int round = 0; round < HANDOVERS; round++) {
		int *request = (int *)success(node).wr_id;
		EQUAL(*request, round);
		free(request);
		EQUAL(ibv_req_notify_cq(node->cq, 0), 0);
	}
	return NULL;
}

/* Nothing but the device orders the two threads' accesses to a request. */
void one_thread_posts_and_another_polls(void)
{
	PAIR(a, b);
	EQUAL(ibv_resize_cq(a->cq, HANDOVERS), 0);
	pthread_t consumer;
	EQUAL(pthread_create(&consumer, NULL, consume, a), 0);
	for (int round = 0; round < HANDOVERS; round++) {
		int *request = malloc(sizeof *request);
		*request = round;
		struct ibv_send_wr wr = { .wr_id = (uintptr_t)request, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)b->memory, b->mr->rkey } };
		while (post(a, wr, 64))
			sched_yield();
	}
	EQUAL(pthread_join(consumer, NULL), 0);
	close_node(a);
	close_node(b);
}

void an_id_with_a_qp(void)
{
	struct rdma_cm_id *id;
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(1), .sin_addr = { htonl(INADDR_LOOPBACK) } };
	EQUAL(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP), 0);
	EQUAL(rdma_resolve_addr(id, NULL, (void *)&address, 1000), 0);
	EQUAL(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } }), 0);
	rdma_destroy_qp(id);
	EQUAL(rdma_destroy_id(id), 0);
}

void writes_to_a_posted_receive(void)
{
	PAIR(a, b);
	struct buffer buffer = allocate(b);
	receive_into(b, buffer.mr, 1);
	buffer.bytes[9] = 1; /* writes_to_a_posted_receive */
}

void reads_a_read_before_its_completion(void)
{
	PAIR(a, b);
	struct buffer buffer = allocate(a);
	post_with(a, buffer.mr, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, b);
	a->memory[0] = buffer.bytes[9]; /* reads_a_read_before_its_completion */
}

void posts_freed_memory(void)
{
	PAIR(a, b);
	struct buffer buffer = allocate(a);
	free(buffer.bytes);
	post_with(a, buffer.mr, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, b); /* posts_freed_memory */
}

void frees_a_posted_receive(void)
{
	PAIR(a, b);
	struct buffer buffer = allocate(b);
	receive_into(b, buffer.mr, 1);
	free(buffer.bytes); /* frees_a_posted_receive */
	post_send(a, 0);
	success(b);
}

void frees_a_posted_send(void)
{
	PAIR(a, b);
	struct buffer buffer = allocate(a);
	post_with(a, buffer.mr, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, b);
	free(buffer.bytes); /* frees_a_posted_send */
	success(a);
}

static int unguarded;

static void *race(void *unused)
{
	unguarded++; /* races_by_itself */
	return unused;
}

void races_by_itself(void)
{
	PAIR(a, b);
	pthread_t thread;
	EQUAL(pthread_create(&thread, NULL, race, NULL), 0);
	race(NULL);
	EQUAL(pthread_join(thread, NULL), 0);
}

/* Stops a peer, sends to it, and lets all the retries of the QP go by. Then sends `signal` to the peer. */
static enum ibv_wc_status send_to_a_stopped_peer(int signal)
{
	volatile uint32_t *qpns = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t peer = fork();
	int side = !!peer;
	retry_count = 3, ack_timeout = 14;
	struct node *node = node_with(IBV_QPT_RC);
	for (qpns[side] = node->qp->qp_num; !qpns[!side];)
		sched_yield();
	connect_to(node, qpns[!side]);
	if (!peer) {
		post_receive(node);
		raise(SIGSTOP);
		success(node);
		exit(0);
	}
	EQUAL(waitpid(peer, NULL, WUNTRACED), peer);
	EQUAL(ibv_req_notify_cq(node->cq, 0), 0);
	post_send(node, 0);
	/* The retries take 0.27 s. */
	EQUAL(readable(node->channel->fd, 1000), 0);
	kill(peer, signal);
	enum ibv_wc_status status = completion(node).status;
	EQUAL(waitpid(peer, NULL, 0), peer);
	return status;
}

void a_peer_at_a_breakpoint_resumes(void)
{
	EQUAL(send_to_a_stopped_peer(SIGCONT), IBV_WC_SUCCESS);
}

void a_peer_at_a_breakpoint_is_killed(void)
{
	EQUAL(send_to_a_stopped_peer(SIGKILL), IBV_WC_RETRY_EXC_ERR);
}
