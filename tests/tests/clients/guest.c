/* What a card's driver leaves alone in a process, and what a process may do to a card. */
#include "cm.h"
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>

static int status_of(pid_t child)
{
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	return status;
}

static void *run_thread(void *(*work)(void *), const pthread_attr_t *attributes)
{
	pthread_t thread;
	void *result;
	CHECK(!pthread_create(&thread, attributes, work, NULL) && !pthread_join(thread, &result));
	return result;
}

struct ends {
	struct rdma_cm_id *listener, *client, *server;
};

static struct ends connection(void)
{
	struct ends ends = { listener_in(RDMA_PS_TCP, 0), new_client(), NULL };
	EQUAL(rdma_connect(ends.client, NULL), 0);
	ends.server = with_qp(next_request(ends.listener->channel), NULL);
	EQUAL(rdma_accept(ends.server, NULL), 0);
	CHECK(!expect(ends.client, EVENT(ESTABLISHED)) && !expect(ends.server, EVENT(ESTABLISHED)));
	return ends;
}

/* Uses one of everything, and gives it all back. */
static void *use_everything(void *unused)
{
	PAIR(a, b);
	struct ibv_cq *cq;
	EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
	exchange(a, b);
	EQUAL(ibv_get_cq_event(b->channel, &cq, &(void *){ NULL }), 0);
	ibv_ack_cq_events(cq, 1);
	EQUAL(reach(a, IBV_WR_RDMA_READ, b->memory, b->mr->rkey), IBV_WC_SUCCESS);
	EQUAL(ibv_query_device_ex(a->context, NULL, &(struct ibv_device_attr_ex){ 0 }), 0);
	EQUAL(access("/sys/class/infiniband/rxe0/ports/1/gids/1", R_OK), 0);
	close_node(a);
	close_node(b);

	struct ends ends = connection();
	EQUAL(rdma_disconnect(ends.client), 0);
	EQUAL(expect(ends.server, EVENT(DISCONNECTED)), 0);
	struct rdma_event_channel *channels[] = { ends.client->channel, ends.listener->channel };
	rdma_destroy_ep(ends.client), rdma_destroy_ep(ends.server), rdma_destroy_ep(ends.listener);
	rdma_destroy_event_channel(channels[0]), rdma_destroy_event_channel(channels[1]);
	return unused;
}

void every_call_works_on_a_stack_of_32_kib(void)
{
	pthread_attr_t attributes;
	size_t size = PTHREAD_STACK_MIN > 32768 ? PTHREAD_STACK_MIN : 32768;
	CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, size));
	run_thread(use_everything, &attributes);
}

static void exit_with_3(int signal)
{
	signal == SIGPROF ? _exit(3) : exit(3);
}

void a_signal_handler_may_exit_whatever_it_interrupts(void)
{
	enum { COUNT = 8 };
	pid_t children[COUNT];
	for (int i = 0; i < COUNT; i++) {
		if ((children[i] = fork()))
			continue;
		((struct sockaddr_in *)server_address())->sin_port = htons(7000 + i);
		struct ends ends = connection();
		PAIR(a, b);
		signal(SIGPROF, exit_with_3), signal(SIGALRM, exit_with_3);
		setitimer(i % 4 ? ITIMER_REAL : ITIMER_PROF, &(struct itimerval){ .it_value.tv_usec = 5000 }, NULL);
		for (;;)
			i % 2 ? exchange(a, b) : (void)rdma_destroy_id(resolved(new_id(ends.client->channel, RDMA_PS_TCP)));
	}
	for (int i = 0; i < COUNT; i++)
		EQUAL(status_of(children[i]), 3 << 8);
}

void a_child_of_vfork_may_close_everything_and_exit(void)
{
	struct ends ends = connection();
	PAIR(a, b);
	pid_t child = vfork();
	if (!child)
		closefrom(3), _exit(0);
	EQUAL(status_of(child), 0);
	exchange(a, b);
	FAILS(rdma_notify(ends.server, IBV_EVENT_COMM_EST), EISCONN);
}

static _Atomic int calls_survived;

static void *call_with_a_cancellation_pending(void *unused)
{
	server_address();
	pthread_cancel(pthread_self());
	PAIR(a, b);
	exchange(a, b);
	close_node(a);
	close_node(b);
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0);
	struct rdma_event_channel *channel = listener->channel;
	EQUAL(rdma_destroy_id(listener), 0);
	rdma_destroy_event_channel(channel);
	calls_survived = 1;
	pthread_testcancel();
	return unused;
}

void only_a_wait_for_an_event_is_a_cancellation_point(void)
{
	CHECK(run_thread(call_with_a_cancellation_pending, NULL) == PTHREAD_CANCELED && calls_survived);
	use_everything(NULL);
}

static _Atomic long polls;

static void *poll_for_ever(void *cq)
{
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	for (;; polls++)
		ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 });
	return NULL;
}

void a_polling_thread_may_be_cancelled_at_any_instruction(void)
{
	PAIR(a, b);
	for (int round = 0; round < 200; round++) {
		pthread_t thread;
		polls = 0;
		EQUAL(pthread_create(&thread, NULL, poll_for_ever, a->cq), 0);
		while (polls < round)
			sched_yield();
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL));
		exchange(a, b);
	}
}

static pthread_t main_thread;
static _Atomic int has_finished;

static void *outlive_the_main_thread(void *unused)
{
	EQUAL(pthread_join(main_thread, NULL), 0);
	PAIR(a, b);
	/* The process must not end while this thread only sleeps. */
	usleep(300000);
	exchange(a, b);
	has_finished = 1;
	return unused;
}

static void report_finish(void)
{
	_exit(has_finished ? 4 : 5);
}

void the_process_ends_with_its_last_own_thread(void)
{
	for (int opens_first = 0; opens_first < 2; opens_first++) {
		pid_t child = fork();
		if (!child) {
			if (opens_first)
				connection();
			atexit(report_finish);
			main_thread = pthread_self();
			EQUAL(pthread_create(&(pthread_t){ 0 }, NULL, outlive_the_main_thread, NULL), 0);
			pthread_exit(NULL);
		}
		EQUAL(status_of(child), 4 << 8);
	}
}

static void close_everything(int way)
{
	if (way == 0)
		closefrom(3);
	if (way == 1)
		EQUAL(close_range(3, ~0u, 0), 0);
	for (int fd = 3; way == 2 && fd < 1024; fd++)
		close(fd);
}

void after_its_descriptors_are_closed_the_device_leaves_new_ones_alone(void)
{
	enum { COUNT = 64 };
	for (int way = 0; way < 3; way++) {
		PAIR(a, b);
		struct ends ends = connection();
		int fds[COUNT];
		char message[8];
		close_everything(way);
		for (int i = 0; i < COUNT; i += 2)
			EQUAL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds + i), 0);
		for (int i = 0; i < COUNT; i++)
			EQUAL(write(fds[i], "mine", 4), 4);

		EQUAL(post(a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, 8), EIO);
		close_node(a);
		close_node(b);
		struct rdma_event_channel *channel = ends.client->channel;
		rdma_destroy_id(ends.client);
		rdma_destroy_event_channel(channel);
		/* This needs the listener's port again. */
		use_everything(NULL);
		for (int i = 0; i < COUNT; i++)
			CHECK(read(fds[i], message, sizeof(message)) == 4 && !memcmp(message, "mine", 4));
	}
}

void marking_descriptors_for_exec_keeps_the_device(void)
{
	PAIR(a, b);
	EQUAL(close_range(3, ~0u, CLOSE_RANGE_CLOEXEC), 0);
	closefrom(500);
	exchange(a, b);
}

struct settings {
	void *handlers[NSIG];
	int is_blocked[NSIG];
	struct rlimit descriptors, locked_memory;
	cpu_set_t processors;
	char directory[PATH_MAX], name[16];
	long timer_slack, dumpable, priority, random, variables;
};

static void read_settings(struct settings *settings)
{
	sigset_t mask;
	pthread_sigmask(SIG_BLOCK, NULL, &mask);
	for (int signal = 1; signal < NSIG; signal++) {
		struct sigaction action = { 0 };
		sigaction(signal, NULL, &action);
		settings->handlers[signal] = action.sa_handler;
		settings->is_blocked[signal] = sigismember(&mask, signal);
	}
	getrlimit(RLIMIT_NOFILE, &settings->descriptors), getrlimit(RLIMIT_MEMLOCK, &settings->locked_memory);
	sched_getaffinity(0, sizeof(cpu_set_t), &settings->processors);
	CHECK(getcwd(settings->directory, PATH_MAX) && !prctl(PR_GET_NAME, settings->name));
	settings->timer_slack = prctl(PR_GET_TIMERSLACK), settings->dumpable = prctl(PR_GET_DUMPABLE);
	settings->priority = getpriority(PRIO_PROCESS, 0), settings->random = random();
	while (environ[settings->variables])
		settings->variables++;
}

void the_settings_of_the_process_and_the_thread_stay_as_they_were(void)
{
	static struct settings before, after;
	srandom(1), read_settings(&before), srandom(1);
	use_everything(NULL);
	read_settings(&after);
	CHECK(!memcmp(&before, &after, sizeof(before)));
	FAILS(waitpid(-1, NULL, WNOHANG | __WALL), ECHILD);
}

void a_signal_that_the_program_blocks_later_waits_for_it(void)
{
	connection();
	sigset_t set;
	int signal;
	sigemptyset(&set), sigaddset(&set, SIGTERM);
	CHECK(!pthread_sigmask(SIG_BLOCK, &set, NULL) && !kill(getpid(), SIGTERM));
	CHECK(!sigwait(&set, &signal) && signal == SIGTERM);
}

static void ignore(int signal)
{
	(void)signal;
}

void a_profilers_signals_fail_no_call(void)
{
	EQUAL(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL), 0);
	EQUAL(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200 }, { 0, 200 } }, NULL), 0);
	for (int round = 0; round < 3; round++)
		use_everything(NULL);
}
