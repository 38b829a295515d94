/* Processes that open the device together, as MPI ranks do, and at once send each other a message.
 * Of RANKS ranks, which meet in the file MEETING, this program starts COUNT from FIRST on. */
#include "fixture.h"

#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>

enum { MOST = 1000 };

static struct {
	_Atomic int opened, connected, finished;
	_Atomic long cpu_to_open;
	union ibv_gid gids[MOST];
	uint32_t qpns[MOST][MOST];
} *meeting;
static int ranks;

static int number(const char *name)
{
	CHECK(getenv(name));
	return atoi(getenv(name));
}

static void wait_for_all(_Atomic int *count)
{
	if (++*count == ranks)
		syscall(SYS_futex, count, FUTEX_WAKE, MOST);
	for (int seen; (seen = *count) < ranks;)
		syscall(SYS_futex, count, FUTEX_WAIT, seen, NULL);
}

static void connect_rank(struct ibv_qp *qp, int rank, int peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = meeting->qpns[peer][rank],
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = GID, .dgid = meeting->gids[peer] } },
		.timeout = 14, .retry_cnt = 7,
	};
	EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), 0);
	attr.qp_state = IBV_QPS_RTR;
	EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER), 0);
	attr.qp_state = IBV_QPS_RTS;
	EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC), 0);
}

static void await_successes(struct node *node, int count)
{
	while (count) {
		struct ibv_wc wc;
		EQUAL(ibv_req_notify_cq(node->cq, 0), 0);
		for (; ibv_poll_cq(node->cq, 1, &wc) == 1; count--)
			EQUAL(wc.status, IBV_WC_SUCCESS);
		if (count) {
			struct ibv_cq *cq;
			void *context;
			EQUAL(ibv_get_cq_event(node->channel, &cq, &context), 0);
			ibv_ack_cq_events(cq, 1);
		}
	}
}

static void run_rank(int rank)
{
	static struct ibv_qp *qps[MOST];
	struct node *node = open_node();
	struct timespec cpu;
	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
	meeting->cpu_to_open += cpu.tv_sec * 1000000 + cpu.tv_nsec / 1000;

	EQUAL(ibv_query_gid(node->context, 1, GID, &meeting->gids[rank]), 0);
	EQUAL(ibv_resize_cq(node->cq, 2 * ranks), 0);
	for (int peer = 0; peer < ranks; peer++) {
		struct ibv_qp_init_attr_ex attributes = qp_attributes(node, IBV_QPT_RC);
		attributes.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
		create_qp(node, attributes);
		meeting->qpns[rank][peer] = (qps[peer] = node->qp)->qp_num;
	}
	wait_for_all(&meeting->opened);
	for (int peer = 0; peer < ranks; peer++) {
		connect_rank(node->qp = qps[peer], rank, peer);
		post_receive(node);
	}
	wait_for_all(&meeting->connected);
	for (int step = 0; step < ranks; step++) {
		node->qp = qps[(rank + step) % ranks];
		post_send(node, 0);
	}
	await_successes(node, 2 * ranks);
	wait_for_all(&meeting->finished);
}

void all_to_all(void)
{
	int file = open(getenv("MEETING"), O_RDWR | O_CREAT, 0600), first = number("FIRST"), count = number("COUNT");
	CHECK(file >= 0 && !ftruncate(file, sizeof *meeting));
	CHECK((meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) != MAP_FAILED);
	CHECK((ranks = number("RANKS")) <= MOST);
	for (int rank = first; rank < first + count; rank++)
		if (!fork()) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			run_rank(rank);
			exit(0);
		}
	for (int status; count--;) {
		CHECK(wait(&status) > 0);
		EQUAL(status, 0);
	}
	printf("%d ranks took %.2f CPU seconds to open the device\n", ranks, meeting->cpu_to_open / 1e6);
}
