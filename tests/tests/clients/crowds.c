/* Very many QPs to one other process, on the socket buffers of a stock Linux. */
#include "fixture.h"
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

enum { STOCK_LIMIT = 212992, MOST_QPS = 100000, MOST_THREADS = 32, STOP_MICROSECONDS = 300000 };

static int capped;

/* rmem_max belongs to the whole machine, so this does to one program what its stock value would. */
int setsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
	static const int limit = STOCK_LIMIT;
	if (level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF) && *(const int *)value > limit) {
		value = &limit;
		capped = 1;
	}
	return syscall(SYS_setsockopt, fd, level, name, value, length);
}

static struct {
	pthread_barrier_t meeting;
	uint32_t qpns[2][MOST_QPS], rkey;
	uint64_t address;
} *shared;

static struct node threads[MOST_THREADS];
static struct ibv_qp *qps[MOST_QPS];
static int qps_each, writes_each;

static void write_on(struct node *node, int index, int left)
{
	node->qp = qps[index];
	struct ibv_send_wr wr = {
		.wr_id = (uint64_t)left << 32 | index, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { shared->address, shared->rkey },
	};
	EQUAL(post(node, wr, 1024), 0);
}

static void *work(void *argument)
{
	struct node *node = argument;
	for (int index = 0; index < qps_each; index++)
		write_on(node, (node - threads) * qps_each + index, writes_each - 1);
	for (int done = 0; done < qps_each * writes_each; done++) {
		uint64_t id = success(node).wr_id;
		if (id >> 32)
			write_on(node, (uint32_t)id, (id >> 32) - 1);
	}
	return NULL;
}

/* Every QP writes to a peer that is stopped at first. */
static void crowd(int thread_count, int qps_per_thread, int writes_per_qp)
{
	/* Other tests may keep the peer from its CPU well beyond the stop. The simulator has timeout 14. */
	qps_each = qps_per_thread, writes_each = writes_per_qp, ack_timeout = 17;
	int count = thread_count * qps_each;
	shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_barrierattr_t between_processes;
	pthread_barrierattr_init(&between_processes);
	pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
	EQUAL(pthread_barrier_init(&shared->meeting, &between_processes, 2), 0);
	setenv("URXE_FAULT", "loss=0.01%", 1);
	pid_t peer = fork();
	int is_peer = peer == 0;
	if (is_peer)
		prctl(PR_SET_PDEATHSIG, SIGKILL);

	struct node *first = open_node();
	CHECK(capped);
	for (int index = 0; index < count; index++) {
		struct node *node = &threads[index / qps_each];
		if (!node->cq) {
			*node = *first;
			CHECK(node->cq = ibv_create_cq(node->context, qps_each, NULL, NULL, 0));
		}
		create_qp(node, qp_attributes(node, IBV_QPT_RC));
		shared->qpns[is_peer][index] = (qps[index] = node->qp)->qp_num;
	}
	if (is_peer)
		shared->address = (uintptr_t)first->memory, shared->rkey = first->mr->rkey;
	pthread_barrier_wait(&shared->meeting);
	for (int index = 0; index < count; index++) {
		first->qp = qps[index];
		connect_to(first, shared->qpns[!is_peer][index]);
	}
	pthread_barrier_wait(&shared->meeting);
	while (is_peer)
		pause();

	kill(peer, SIGSTOP);
	EQUAL(waitpid(peer, NULL, WUNTRACED), peer);
	pthread_t ids[MOST_THREADS];
	/* A process of its own ends the stop in time, however busy the threads here are. */
	if (!fork()) {
		usleep(STOP_MICROSECONDS);
		_exit(kill(peer, SIGCONT));
	}
	for (int thread = 0; thread < thread_count; thread++)
		EQUAL(pthread_create(&ids[thread], NULL, work, &threads[thread]), 0);
	for (int thread = 0; thread < thread_count; thread++)
		pthread_join(ids[thread], NULL);

	long dropped = -1;
	char line[1024];
	for (FILE *snmp = fopen("/proc/net/snmp", "r"); fgets(line, sizeof line, snmp);)
		sscanf(line, "Udp: %*d %*d %*d %*d %ld", &dropped);
	fprintf(stderr, "full sockets dropped %ld datagrams\n", dropped);
	CHECK(dropped >= 0 && dropped <= 200);
}

void a_hundred_thousand_qps_outlast_loss_and_a_stopped_peer(void)
{
	crowd(1, MOST_QPS, 1);
}

void many_threads_with_many_qps_outlast_loss_and_a_stopped_peer(void)
{
	crowd(MOST_THREADS, 64, 50);
}
