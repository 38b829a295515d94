/* Who takes the packets, and what a program may rely on whoever does. */
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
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

/* If it is set, the program sleeps there, and not on its channel. */
static int epoll;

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

/* Gives the end of a connection whose other end, in another process, answers every message. */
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

static long reads_of_this_thread(void)
{
	long reads;
	FILE *file = fopen("/proc/thread-self/io", "r");
	EQUAL(fscanf(file, "%*s %*d %*s %*d syscr: %ld", &reads), 1);
	fclose(file);
	return reads;
}

void a_blocked_thread_takes_its_packets_itself(void)
{
	struct node *node = start_echo();
	/* An event that another thread raises has to be read from the channel. On a busy machine some are. */
	for (long before = -100; reads_of_this_thread() - before > 5; ping_pong(node, 30))
		before = reads_of_this_thread();
}

static long nanoseconds(clockid_t clock)
{
	struct timespec time;
	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

void a_thread_in_epoll_takes_its_packets_itself(void)
{
	struct node *node = in_epoll(start_echo());
	/* On a busy machine the background thread steps in now and then. */
	for (int in_a_row = 0; in_a_row < 3;) {
		long own = -nanoseconds(CLOCK_THREAD_CPUTIME_ID), all = -nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
		ping_pong(node, 20);
		own += nanoseconds(CLOCK_THREAD_CPUTIME_ID), all += nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
		in_a_row = 10 * (all - own) < own ? in_a_row + 1 : 0;
	}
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

static void interrupt_once(struct node *node, int flags)
{
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = flags }, NULL);
	/* On a busy machine the first signal may come before the wait has begun. */
	for (int in_a_row = 0; in_a_row < 5; in_a_row = signals == 1 ? in_a_row + 1 : 0) {
		ping_pong(node, 20);
		take_events(node);
		signals = 0;
		ualarm(1000, 50000);
		while (next_event(node) != EINTR)
			;
		ualarm(0, 0);
	}
}

void one_signal_interrupts_a_wait_that_serves_the_sockets(void)
{
	interrupt_once(start_echo(), 0);
}

void one_signal_interrupts_epoll_even_with_sa_restart(void)
{
	interrupt_once(in_epoll(start_echo()), SA_RESTART);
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
