/* The device as a guest in a process, and among other processes. */
#include <dirent.h>
#include <pthread.h>
#include <signal.h>

#include "fixture.h"

static void expect_success(pid_t child)
{
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
}

static int entries(const char *path)
{
	DIR *directory = opendir(path);
	int count = 0;
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static _Atomic int stop;

static void *keep_busy(void *unused)
{
	PAIR(a, b);
	while (!stop) {
		exchange(a, b);
		EQUAL(ibv_dealloc_pd(ibv_alloc_pd(a->context)), 0);
	}
	return unused;
}

void a_child_of_a_busy_parent_queries_cleans_up_and_opens_afresh(void)
{
	PAIR(a, b);
	pthread_t thread;
	EQUAL(pthread_create(&thread, NULL, keep_busy, NULL), 0);
	for (int round = 0; round < 20; round++) {
		pid_t child = fork();
		if (!child) {
			struct ibv_port_attr port;
			EQUAL(ibv_query_port(a->context, 1, &port), 0);
			EQUAL(port.state, IBV_PORT_ACTIVE);
			this_host(a);
			CHECK(post(a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, 8));
			close_node(a);
			PAIR(c, d);
			exchange(c, d);
			exit(0);
		}
		expect_success(child);
		exchange(a, b);
	}
	stop = 1;
	pthread_join(thread, NULL);
}

void an_executed_program_inherits_the_device_but_no_descriptor(void)
{
	closefrom(3);
	PAIR(a, b);
	EQUAL(system("test $(ls /proc/self/fd | wc -l) = 4 && ibv_devinfo -d rxe0"), 0);
	exchange(a, b);
}

static uint32_t swap_numbers(int socket, uint32_t number)
{
	EQUAL(write(socket, &number, 4), 4);
	EQUAL(read(socket, &number, 4), 4);
	return number;
}

/* Starts a process that serves one-sided operations on a QP connected to `node`'s. */
static pid_t start_neighbour(struct node *node, uint32_t *rkey)
{
	int pair[2];
	EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
	pid_t child = fork();
	if (!child) {
		struct node *own = node_with(IBV_QPT_RC);
		connect_to(own, swap_numbers(pair[1], own->qp->qp_num));
		swap_numbers(pair[1], ibv_reg_mr_iova(own->pd, own->memory, SIZE, 0, ALL_ACCESS)->rkey);
		for (;;)
			pause();
	}
	connect_to(node, swap_numbers(pair[0], node->qp->qp_num));
	*rkey = swap_numbers(pair[0], 0);
	return child;
}

void neighbours_on_the_port_survive_each_others_death(void)
{
	enum { COUNT = 5 };
	struct node *nodes[COUNT];
	uint32_t rkeys[COUNT];
	pid_t neighbours[COUNT];
	for (int i = 0; i < COUNT; i++)
		neighbours[i] = start_neighbour(nodes[i] = node_with(IBV_QPT_RC), &rkeys[i]);
	for (int victim = 0; victim < COUNT; victim++) {
		kill(neighbours[victim], SIGKILL);
		for (int round = 0; round < 100; round++)
			for (int i = victim + 1; i < COUNT; i++)
				EQUAL(reach(nodes[i], IBV_WR_RDMA_WRITE, 0, rkeys[i]), IBV_WC_SUCCESS);
	}
}

void closing_leaves_no_thread_or_descriptor(void)
{
	int threads = entries("/proc/self/task"), descriptors = entries("/proc/self/fd");
	for (int round = 0; round < 3; round++) {
		PAIR(a, b);
		exchange(a, b);
		close_node(a);
		close_node(b);
		EQUAL(entries("/proc/self/fd"), descriptors);
		/* A joined thread is listed for a moment longer. */
		while (entries("/proc/self/task") != threads)
			usleep(1000);
	}
}

static long processor_microseconds(void)
{
	struct timespec used;
	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
	return used.tv_sec * 1000000 + used.tv_nsec / 1000;
}

void an_idle_device_takes_no_processor_and_little_memory(void)
{
	PAIR(a, b);
	exchange(a, b);
	/* Once the timers of the exchange have run out, half a second costs only this thread's sleep. */
	for (long before = -1000; processor_microseconds() - before >= 500; usleep(500000))
		before = processor_microseconds();

	long resident_pages;
	EQUAL(fscanf(fopen("/proc/self/statm", "r"), "%*d %ld", &resident_pages), 1);
	CHECK(resident_pages * getpagesize() < 16 << 20);
}
