/* Who takes the packets, and what a program may rely on whoever does. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>

#include "fixture.h"

static pid_t start_child(void)
{
	pid_t child = fork();
	CHECK(child >= 0);
	if (!child)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	return child;
}

/* What the processes of a test tell each other. */
static volatile struct {
	uint32_t qpn[2], is_ready[2], has_received, answered;
} *shared;

static void share(void)
{
	shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(shared != MAP_FAILED);
}

#define UNTIL(condition) while (!(condition)) usleep(100)

/* One end of a connection between two processes, with a receive posted. */
static struct node *meet(int side)
{
	struct node *node = node_with(IBV_QPT_RC);
	shared->qpn[side] = node->qp->qp_num;
	UNTIL(shared->qpn[!side]);
	connect_to(node, shared->qpn[!side]);
	post_receive(node);
	shared->is_ready[side] = 1;
	UNTIL(shared->is_ready[!side]);
	return node;
}

/* If one is set, the program sleeps there, and not on its channel. */
static int epoll, is_in_poll;

static struct node *in_poll(struct node *node)
{
	is_in_poll = 1, epoll = 0;
	return node;
}

static struct node *in_epoll(struct node *node)
{
	CHECK((epoll = epoll_create1(0)) > 0);
	EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, node->channel->fd, &(struct epoll_event){ .events = EPOLLIN }), 0);
	return node;
}

static int next_event(struct node *node)
{
	struct ibv_cq *cq;
	if (epoll && epoll_wait(epoll, &(struct epoll_event){}, 1, -1) != 1)
		return errno;
	if (is_in_poll && readable(node->channel->fd, -1) != 1)
		return errno;
	if (ibv_get_cq_event(node->channel, &cq, &(void *){ 0 }))
		return errno;
	ibv_ack_cq_events(cq, 1);
	EQUAL(ibv_req_notify_cq(cq, 0), 0);
	return 0;
}

/* Sleeps on events until a message has come, and posts the next receive. */
static void sleep_until_message(struct node *node)
{
	for (struct ibv_wc wc;;) {
		if (!ibv_poll_cq(node->cq, 1, &wc)) {
			EQUAL(next_event(node), 0);
			continue;
		}
		EQUAL(wc.status, IBV_WC_SUCCESS);
		if (wc.opcode == IBV_WC_RECV)
			return post_receive(node);
	}
}

/* Returns the end of a connection whose other end, in another process, answers every message. */
static struct node *start_echo(void)
{
	share();
	int is_echo = !start_child();
	struct node *node = meet(is_echo);
	EQUAL(ibv_req_notify_cq(node->cq, 0), 0);
	while (is_echo) {
		sleep_until_message(node);
		post_send(node, 0);
		shared->answered++;
	}
	return node;
}

static void ping_pong(struct node *node, int rounds)
{
	while (rounds--) {
		post_send(node, 0);
		sleep_until_message(node);
	}
}

/* Leaves no event unread, and the CQ armed. */
static void take_events(struct node *node)
{
	while (readable(node->channel->fd, 0))
		EQUAL(next_event(node), 0);
}

static long nanoseconds(clockid_t clock)
{
	struct timespec time;
	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

void epoll_keeps_its_timeout_its_errors_and_its_other_descriptors(void)
{
	struct node *node = in_epoll(start_echo());
	struct epoll_event event;
	int ends[2];
	EQUAL(pipe(ends), 0);
	EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){ EPOLLIN | EPOLLET, { .u32 = 7 } }), 0);
	for (int round = 0; round < 40; round++) {
		ping_pong(node, 50);
		take_events(node);
		long start = nanoseconds(CLOCK_MONOTONIC);
		errno = EDOM;
		EQUAL(write(ends[1], "", 1), 1);
		EQUAL(epoll_pwait(epoll, &event, 1, round % 2 * -1, NULL), 1);
		CHECK(event.data.u32 == 7 && errno == EDOM);
		CHECK(epoll_wait(epoll, &event, 0, -1) == -1 && errno == EINVAL);
		CHECK(epoll_wait(999, &event, 1, -1) == -1 && errno == EBADF);
		EQUAL(epoll_wait(epoll, &event, 1, round % 5), 0);
		CHECK(nanoseconds(CLOCK_MONOTONIC) - start >= round % 5 * 1000000);
	}
}

void poll_keeps_its_timeout_its_errors_and_its_other_descriptors(void)
{
	struct node *node = in_poll(start_echo());
	int ends[2];
	EQUAL(pipe(ends), 0);
	for (int round = 0; round < 40; round++) {
		ping_pong(node, 50);
		take_events(node);
		struct pollfd fds[] = { { ends[0], POLLIN, -1 }, { -1, POLLIN, -1 }, { ends[1], POLLOUT, 0 }, { 999, 0, 0 } };
		const struct timespec timeout = { 0, round % 5 * 1000000 };
		errno = EDOM;
		EQUAL(poll(fds, 4, round % 2 * -1), 2);
		CHECK(!fds[0].revents && !fds[1].revents && fds[2].revents == POLLOUT && fds[3].revents == POLLNVAL);
		long start = nanoseconds(CLOCK_MONOTONIC);
		EQUAL(round % 2 ? ppoll(fds, 2, &timeout, NULL) : poll(fds, round % 4, round % 5), 0);
		CHECK(nanoseconds(CLOCK_MONOTONIC) - start >= timeout.tv_nsec && errno == EDOM);
		ping_pong(node, 50);
		CHECK(ppoll(fds, 2, &(struct timespec){ 0, -1 }, NULL) == -1 && errno == EINVAL);
		CHECK(poll((void *)map(4096, PROT_NONE), 1, -1) == -1 && errno == EFAULT);
	}
}

void a_thread_that_leaves_its_event_loop_is_still_served(void)
{
	struct node *node = in_epoll(start_echo());
	for (int round = 1; round < 20; round++) {
		ping_pong(node, 50);
		post_send(node, 0);
		/* With an event unread, the next post waits for company. */
		EQUAL(epoll_wait(epoll, &(struct epoll_event){}, 1, -1), 1);
		post_receive(node);
		post_send(node, 0);
		UNTIL(shared->answered == round * 52u);
		for (int reply = 0; reply < 2; reply++)
			while (success(node).opcode != IBV_WC_RECV)
				;
		post_receive(node);
	}
}

static volatile sig_atomic_t signals;

static void count_signal(int signal)
{
	(void)signal;
	signals++;
}

void a_handler_with_sa_restart_interrupts_no_wait(void)
{
	struct node *node = start_echo();
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count_signal }, NULL);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART }, NULL);
	ualarm(300, 300);
	while (signals < 200)
		ping_pong(node, 1);
}

static int is_asleep(pid_t thread)
{
	char path[64], state = 0;
	sprintf(path, "/proc/self/task/%d/stat", thread);
	FILE *file = fopen(path, "r");
	EQUAL(fscanf(file, "%*d %*s %c", &state), 1);
	fclose(file);
	return state == 'S';
}

/* Once the main thread sleeps in its wait, and this many microseconds later, it gets each of these. */
static volatile int is_waiting, delay, first_signal;

static void *signal_main_thread(void *unused)
{
	while (!is_waiting || !is_asleep(getpid()))
		sched_yield();
	usleep(delay);
	if (first_signal) {
		EQUAL(syscall(SYS_tgkill, getpid(), getpid(), first_signal), 0);
		while (!signals || !is_asleep(getpid()))
			sched_yield();
	}
	EQUAL(syscall(SYS_tgkill, getpid(), getpid(), SIGALRM), 0);
	return unused;
}

static sigjmp_buf before_wait;

static void jump_out(int signal)
{
	siglongjmp(before_wait, signal);
}

/* The delays cover the short sleeps of a wait that serves the sockets, its last sleep, and the change between them. */
static void interrupt_waits(struct node *node, struct sigaction action)
{
	sigaction(SIGALRM, &action, NULL);
	for (delay = 0; delay < 3000; delay += 50) {
		pthread_t thread;
		is_waiting = 0;
		EQUAL(pthread_create(&thread, NULL, signal_main_thread, NULL), 0);
		ping_pong(node, 20);
		take_events(node);
		signals = 0;
		if (!sigsetjmp(before_wait, 1)) {
			is_waiting = 1;
			EQUAL(next_event(node), EINTR);
			EQUAL(signals, first_signal ? 2 : 1);
		}
		EQUAL(pthread_join(thread, NULL), 0);
		sigset_t blocked;
		int cancellation;
		CHECK(!sigprocmask(SIG_BLOCK, NULL, &blocked) && sigisemptyset(&blocked));
		CHECK(!pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, &cancellation) && cancellation == PTHREAD_CANCEL_ENABLE);
	}
}

void one_signal_interrupts_a_wait_at_any_point(void)
{
	interrupt_waits(start_echo(), (struct sigaction){ .sa_handler = count_signal });
}

void one_signal_interrupts_a_wait_that_another_has_restarted(void)
{
	sigaction(first_signal = SIGUSR1, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART }, NULL);
	interrupt_waits(start_echo(), (struct sigaction){ .sa_handler = count_signal });
}

void one_signal_interrupts_epoll_even_with_sa_restart(void)
{
	interrupt_waits(in_epoll(start_echo()), (struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART });
}

void one_signal_interrupts_poll_even_with_sa_restart(void)
{
	interrupt_waits(in_poll(start_echo()), (struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART });
}

void a_handler_may_jump_out_of_a_wait(void)
{
	struct node *node = start_echo();
	interrupt_waits(node, (struct sigaction){ .sa_handler = jump_out, .sa_flags = SA_RESTART });
	interrupt_waits(in_epoll(node), (struct sigaction){ .sa_handler = jump_out });
	interrupt_waits(in_poll(node), (struct sigaction){ .sa_handler = jump_out });
}

/* The background thread gets a CPU only if this one gives it up, which a thread that works between its polls does not. */
void a_poller_needs_no_other_thread(void)
{
	struct node *node = start_echo();
	cpu_set_t one;
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	DIR *tasks = opendir("/proc/self/task");
	for (struct dirent *task; (task = readdir(tasks));) {
		pid_t thread = atoi(task->d_name);
		CHECK(!thread || !sched_setaffinity(thread, sizeof one, &one));
		CHECK(!thread || thread == getpid() || !sched_setscheduler(thread, SCHED_IDLE, &(struct sched_param){ 0 }));
	}
	for (int round = 0; round < 2000; round++) {
		post_send(node, 0);
		for (struct ibv_wc wc; !ibv_poll_cq(node->cq, 1, &wc) || wc.opcode != IBV_WC_RECV;)
			for (long end = nanoseconds(CLOCK_MONOTONIC) + 2000; nanoseconds(CLOCK_MONOTONIC) < end;)
				;
		post_receive(node);
	}
}

void posts_that_are_held_leave_before_their_region_goes(void)
{
	PAIR(a, b);
	for (int round = 0; round < 50; round++) {
		struct ibv_mr *own = a->mr;
		CHECK(a->mr = ibv_reg_mr(a->pd, a->memory, SIZE, 0));
		for (int poll = 0; poll < 100; poll++)
			EQUAL(ibv_poll_cq(a->cq, 1, &(struct ibv_wc){ 0 }), 0);
		struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)b->memory, b->mr->rkey } };
		for (int i = 0; i < 3; i++)
			EQUAL(post(a, write, 4), 0);
		EQUAL(ibv_dereg_mr(a->mr), 0);
		a->mr = own;
		for (int i = 0; i < 3; i++)
			success(a);
	}
}

void channels_are_never_writable(void)
{
	struct node *node = open_node();
	struct pollfd fds[] = { { node->channel->fd, POLLIN | POLLOUT, 0 }, { node->context->async_fd, POLLIN | POLLOUT, 0 } };
	EQUAL(poll(fds, 2, 0), 0);
}

static void *send_until_refused(void *argument)
{
	struct node *node = argument;
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)node->memory, node->mr->rkey } };
	while (post(node, write, SIZE) != EIO && ibv_poll_cq(node->cq, 1, &(struct ibv_wc){ 0 }) >= 0)
		shared->answered++;
	return NULL;
}

/* The program's new sockets get the numbers of the device's. Each has one byte, and must keep it and get no more. */
void a_verb_under_way_never_touches_descriptors_that_replace_the_devices(void)
{
	share();
	for (int round = 0; round < 30; round++) {
		struct node *node = node_with(IBV_QPT_RC);
		connect_to(node, node->qp->qp_num);
		pthread_t thread;
		shared->answered = 0;
		EQUAL(pthread_create(&thread, NULL, send_until_refused, node), 0);
		UNTIL(shared->answered > 100);
		closefrom(3);
		int ends[20][2];
		for (int i = 0; i < 20; i++) {
			EQUAL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends[i]), 0);
			CHECK(write(ends[i][0], "x", 1) == 1 && write(ends[i][1], "x", 1) == 1);
		}
		EQUAL(pthread_join(thread, NULL), 0);
		for (int i = 0; i < 40; i++)
			EQUAL(read(ends[i / 2][i % 2], (char[2]){ 0 }, 2), 1);
		closefrom(3);
	}
}

static void *ping_pong_for_ever(void *node)
{
	for (;; shared->has_received++)
		ping_pong(node, 1);
	return NULL;
}

static void cancel_amid_events(struct node *node)
{
	pthread_t thread;
	EQUAL(pthread_create(&thread, NULL, ping_pong_for_ever, node), 0);
	UNTIL(shared->has_received > 200);
	EQUAL(pthread_cancel(thread), 0);
	EQUAL(pthread_join(thread, NULL), 0);
	close_node(node);
}

void a_thread_whose_events_keep_coming_can_be_cancelled(void)
{
	cancel_amid_events(start_echo());
}

void a_thread_in_epoll_can_be_cancelled(void)
{
	cancel_amid_events(in_epoll(start_echo()));
}

void a_thread_in_poll_can_be_cancelled(void)
{
	cancel_amid_events(in_poll(start_echo()));
}

enum { THREADS = 3, MESSAGES = 3000 };
static _Atomic int messages;

static void *answer_events(void *argument)
{
	struct node *node = argument;
	for (;;) {
		EQUAL(next_event(node), 0);
		for (struct ibv_wc wc; ibv_poll_cq(node->cq, 1, &wc);) {
			EQUAL(wc.status, IBV_WC_SUCCESS);
			if (wc.opcode == IBV_WC_RECV && ++messages < MESSAGES) {
				post_receive(node);
				post_send(node, 0);
			}
		}
	}
	return NULL;
}

void threads_that_share_a_channel_miss_no_event(void)
{
	struct node *node = start_echo();
	for (int i = 0; i < THREADS; i++)
		EQUAL(pthread_create(&(pthread_t){ 0 }, NULL, answer_events, node), 0);
	post_send(node, 0);
	UNTIL(messages == MESSAGES);
	UNTIL(!readable(node->channel->fd, 0));
}

void an_event_that_is_being_raised_goes_with_its_cq(void)
{
	struct node *a = open_node(), *b = open_node();
	EQUAL(fcntl(b->channel->fd, F_SETFL, O_NONBLOCK), 0);
	for (int round = 1; round < 250; round++) {
		create_qp(a, qp_attributes(a, IBV_QPT_RC));
		create_qp(b, qp_attributes(b, IBV_QPT_RC));
		join(a, b);
		EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
		post_receive(b);
		a->memory[63] = round;
		post_send(a, 0);
		while (*(volatile char *)&b->memory[63] != (char)round)
			;
		EQUAL(ibv_destroy_qp(b->qp), 0);
		EQUAL(ibv_destroy_cq(b->cq), 0);
		success(a);
		EQUAL(readable(b->channel->fd, 0), 0);
		EQUAL(ibv_destroy_qp(a->qp), 0);
		CHECK(b->cq = ibv_create_cq(b->context, DEPTH, b, b->channel, 0));
	}
}

void a_post_leaves_though_an_event_is_never_read(void)
{
	PAIR(a, b);
	for (char round = 1; round < 50; round++) {
		EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
		a->memory[63] = round;
		post_receive(b);
		post_send(a, 0);
		UNTIL(*(volatile char *)&b->memory[63] == round);
		EQUAL(readable(a->channel->fd, -1), 1);
		success(a);
		success(b);
	}
}

static void wait_until_stopped(pid_t child)
{
	int status;
	EQUAL(waitpid(child, &status, WUNTRACED), child);
	CHECK(WIFSTOPPED(status));
}

/* Puts more datagrams into the socket of the process with that QP than one read takes. */
static void send_strays(uint32_t qpn)
{
	struct sockaddr_in port = { AF_INET, htons(4791), { htonl(INADDR_LOOPBACK) }, { 0 } };
	uint32_t packet[4] = { 0, htonl(qpn) };
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	for (int i = 0; i < 100; i++)
		EQUAL(sendto(fd, packet, sizeof packet, 0, (void *)&port, sizeof port), sizeof packet);
}

static void be_stopped_past_the_timeout(int polls)
{
	share();
	/* One try of 537 ms. */
	retry_count = 0;
	pid_t responder = start_child();
	if (!responder) {
		struct node *node = meet(0);
		raise(SIGSTOP);
		success(node);
		shared->has_received = 1;
		pause();
	}
	pid_t requester = start_child();
	if (!requester) {
		struct node *node = meet(1);
		EQUAL(ibv_req_notify_cq(node->cq, 0), 0);
		raise(SIGSTOP);
		for (int i = 0; i < polls; i++)
			EQUAL(ibv_poll_cq(node->cq, 1, &(struct ibv_wc){ 0 }), 0);
		post_send(node, 0);
		raise(SIGSTOP);
		if (!polls)
			EQUAL(next_event(node), 0);
		success(node);
		_exit(0);
	}
	wait_until_stopped(responder);
	wait_until_stopped(requester);
	kill(requester, SIGCONT);
	wait_until_stopped(requester);
	send_strays(shared->qpn[1]);
	kill(responder, SIGCONT);
	UNTIL(shared->has_received);
	usleep(700000);
	kill(requester, SIGCONT);
	int status;
	EQUAL(waitpid(requester, &status, 0), requester);
	EQUAL(status, 0);
}

void a_stopped_sleeper_reads_its_answer_before_it_times_out(void)
{
	be_stopped_past_the_timeout(0);
}

void a_stopped_poller_reads_its_answer_before_it_times_out(void)
{
	be_stopped_past_the_timeout(10000);
}
