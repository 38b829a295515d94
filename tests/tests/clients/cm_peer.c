/* One end of connections between processes. Each function is a part that a test gives it to play. */
#include "cm.h"
#include <dirent.h>
#include <malloc.h>
#include <sys/resource.h>

enum { AT_ONCE = 1000, ROUNDS = 100 };

static void say(const char *line)
{
	puts(line);
	fflush(stdout);
}

static void await_line(void)
{
	for (int byte = 0; byte != '\n' && byte != EOF;)
		byte = getchar();
}

/* Reports a disconnection, or exits at the end of its input with no word to the library. */
static void hold(struct rdma_cm_id *id)
{
	struct pollfd sources[] = { { id->channel->fd, POLLIN, 0 }, { STDIN_FILENO, POLLIN, 0 } };
	say("established");
	CHECK(poll(sources, 2, -1) > 0);
	if (sources[0].revents) {
		EQUAL(expect(id, EVENT(DISCONNECTED)), 0);
		say("disconnected");
	}
}

static struct rdma_cm_id *connected(void)
{
	struct rdma_cm_id *id = new_client();
	EQUAL(rdma_connect(id, NULL), 0);
	EQUAL(expect(id, EVENT(ESTABLISHED)), 0);
	return id;
}

static void serve(struct rdma_cm_id *listener)
{
	say("serving");
	struct rdma_cm_id *id = with_qp(next_request(listener->channel), NULL);
	EQUAL(rdma_accept(id, NULL), 0);
	EQUAL(expect(id, EVENT(ESTABLISHED)), 0);
	hold(id);
}

void server(void)
{
	serve(listener_in(RDMA_PS_TCP, 0));
}

void client(void)
{
	hold(connected());
}

void client_that_calls__exit(void)
{
	client();
	_exit(0);
}

void client_that_calls_quick_exit(void)
{
	client();
	quick_exit(0);
}

/* The client's child uses the library afresh and exits. */
void forking_client(void)
{
	struct rdma_cm_id *id = connected();
	int status;
	if (!fork()) {
		resolved(new_id(new_channel(), RDMA_PS_TCP));
		rdma_destroy_id(id);
		exit(0);
	}
	CHECK(wait(&status) > 0 && !status);
	hold(id);
}

void disconnecting_client(void)
{
	struct rdma_cm_id *id = connected();
	hold(id);
	EQUAL(rdma_disconnect(id), 0);
	EQUAL(expect(id, EVENT(DISCONNECTED)), 0);
}

void rejected_client(void)
{
	struct rdma_cm_id *id = new_client();
	EQUAL(rdma_connect(id, NULL), 0);
	EQUAL(expect(id, EVENT(REJECTED)), NO_LISTENER);
}

void stranded_client(void)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	EQUAL(rdma_resolve_addr(id, NULL, server_address(), 2000), 0);
	CHECK(expect(id, EVENT(ADDR_ERROR)) < 0);
}

/* Serves a client once its port has had two changes of its GID table, with no other event on the listener. */
void server_whose_address_returns(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0);
	for (int change = 0; change < 2; change++) {
		struct ibv_async_event event;
		EQUAL(ibv_get_async_event(listener->verbs, &event), 0);
		EQUAL(event.event_type, IBV_EVENT_GID_CHANGE);
		ibv_ack_async_event(&event);
		say("changed");
	}
	serve(listener);
}

/* With one descriptor free or none, connecting fails at once. It can be tried again. */
void client_short_of_descriptors(void)
{
	struct rdma_cm_id *id = new_client();
	int last = -1;
	CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 256, 256 }));
	for (int fd; (fd = dup(STDERR_FILENO)) >= 0;)
		last = fd;
	for (int spare = 0; spare < 2; spare++) {
		FAILS(rdma_connect(id, NULL), EMFILE);
		close(last--);
	}
	for (int spare = 0; spare < 8; spare++)
		close(last--);
	EQUAL(rdma_connect(id, NULL), 0);
	EQUAL(expect(id, EVENT(ESTABLISHED)), 0);
}

void late_server(void)
{
	FAILS(rdma_bind_addr(new_id(new_channel(), RDMA_PS_TCP), server_address()), EADDRINUSE);
}

void server_behind_a_wildcard(void)
{
	FAILS(rdma_bind_addr(new_id(new_channel(), RDMA_PS_TCP), server_address()), EADDRNOTAVAIL);
}

/* Where there is only one user, as in a user namespace, it stays that one. */
void server_that_drops_its_privileges(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0);
	CHECK(!setuid(65534) || errno == EINVAL);
	serve(listener);
}

/* Has the device open, and nothing to do with the connection manager. */
void bystander(void)
{
	open_device();
	say("open");
	await_line();
}

struct usage {
	size_t bytes, descriptors;
};

static struct usage usage(void)
{
	struct mallinfo2 heap = mallinfo2();
	struct usage usage = { heap.uordblks + heap.hblkhd, 0 };
	DIR *descriptors = opendir("/proc/self/fd");
	while (readdir(descriptors))
		usage.descriptors++;
	closedir(descriptors);
	return usage;
}

/* Handles events until AT_ONCE connections have all been up together, and have gone again. */
static void run_round(struct rdma_event_channel *channel, int active, int await_time_wait)
{
	static struct rdma_cm_id *ids[AT_ONCE];
	static struct ibv_cq *cq;
	for (int i = 0; active && i < AT_ONCE; i++)
		EQUAL(rdma_resolve_addr(ids[i] = new_id(channel, RDMA_PS_TCP), NULL, server_address(), 2000), 0);
	for (int up = 0, gone = 0; gone < AT_ONCE;) {
		struct rdma_cm_event *event;
		EQUAL(rdma_get_cm_event(channel, &event), 0);
		struct rdma_cm_event seen = *event;
		CHECK(!seen.status && !rdma_ack_cm_event(event));
		CHECK(cq = cq ?: ibv_create_cq(seen.id->verbs, 1, NULL, NULL, 0));
		if (seen.event == EVENT(ADDR_RESOLVED))
			EQUAL(rdma_resolve_route(seen.id, 2000), 0);
		if (seen.event == EVENT(ROUTE_RESOLVED))
			EQUAL(rdma_connect(with_qp(seen.id, cq), NULL), 0);
		if (seen.event == EVENT(CONNECT_REQUEST))
			EQUAL(rdma_accept(with_qp(seen.id, cq), NULL), 0);
		if (seen.event == EVENT(ESTABLISHED) && ++up == AT_ONCE && active)
			for (int i = 0; i < AT_ONCE; i++)
				EQUAL(rdma_disconnect(ids[i]), 0);
		if (seen.event == EVENT(DISCONNECTED))
			EQUAL(rdma_disconnect(seen.id), 0);
		if (seen.event == (await_time_wait ? EVENT(TIMEWAIT_EXIT) : EVENT(DISCONNECTED))) {
			rdma_destroy_ep(seen.id);
			gone++;
		}
	}
}

/*
 * Bounded tables, such as that of resting QP numbers, fill during the first rounds. The rounds that
 * are measured sit out their time-wait, so that nothing is rightly in use after them.
 */
static void churn(struct rdma_event_channel *channel, int active)
{
	enum { WARM_UP = 20 };
	struct usage before = { 0 };
	for (int round = -WARM_UP; round <= ROUNDS; round++) {
		int measured = round == 0 || round == ROUNDS;
		run_round(channel, active, measured);
		if (round == 0)
			before = usage();
		if (measured && !active)
			say("round over");
		if (measured && active)
			await_line();
	}
	struct usage after = usage();
	printf("%zu bytes in use, then %zu\n", before.bytes, after.bytes);
	EQUAL(after.descriptors, before.descriptors);
	/* Less than the smallest allocation for each connection. */
	CHECK(after.bytes < before.bytes + 8 * AT_ONCE * ROUNDS);
}

void churning_server(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0);
	say("listening");
	churn(listener->channel, 0);
	await_line();
}

void churning_client(void)
{
	churn(new_channel(), 1);
}
