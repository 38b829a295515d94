/* The rules of librdmacm, with both ends in one process. */
#include "cm.h"
#include <pthread.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <sys/time.h>

static struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	int mask = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_AV | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC;
	EQUAL(ibv_query_qp(qp, &attr, mask, &(struct ibv_qp_init_attr){ 0 }), 0);
	return attr;
}

static void set_flag(struct rdma_cm_id *id, int option)
{
	EQUAL(rdma_set_option(id, RDMA_OPTION_ID, option, &(int){ 1 }, sizeof(int)), 0);
}

static void send_greeting(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	char sent[] = "hello", received[sizeof(sent)] = "";
	struct ibv_mr *source = rdma_reg_msgs(from, sent, sizeof(sent)), *sink = rdma_reg_msgs(to, received, sizeof(sent));
	struct ibv_wc wc;
	EQUAL(rdma_post_recv(to, NULL, received, sizeof(sent), sink), 0);
	EQUAL(rdma_post_send(from, NULL, sent, sizeof(sent), source, 0), 0);
	CHECK(rdma_get_send_comp(from, &wc) == 1 && !wc.status && rdma_get_recv_comp(to, &wc) == 1 && !wc.status);
	CHECK(!strcmp(sent, received) && !rdma_dereg_mr(source) && !rdma_dereg_mr(sink));
}

void a_connection_carries_what_each_side_asked_for(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0), *client = new_id(new_channel(), RDMA_PS_TCP);
	listener->context = &listener;
	EQUAL(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ 0x60 }, 1), 0);
	EQUAL(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 21 }, 1), 0);
	with_qp(resolved(client), NULL);
	CHECK(client->port_num == 1 && client->route.num_paths == 1 && client->route.path_rec->hop_limit > 1);
	EQUAL(rdma_connect(client, &(struct rdma_conn_param){ "ask", 4, 4, 8, 1, 5, 6, 0, 0 }), 0);

	struct rdma_cm_event *event = next_event(listener->channel, EVENT(CONNECT_REQUEST));
	struct rdma_conn_param *seen = &event->param.conn;
	struct rdma_cm_id *server = event->id;
	CHECK(event->listen_id == listener && server->context == &listener && server->verbs == client->verbs);
	CHECK(seen->private_data_len == 56 && !strcmp(seen->private_data, "ask") && seen->qp_num == client->qp->qp_num);
	CHECK(seen->responder_resources == 8 && seen->initiator_depth == 4);
	CHECK(seen->retry_count == 5 && seen->rnr_retry_count == 6);
	CHECK(rdma_get_dst_port(server) == rdma_get_src_port(client) && ntohs(rdma_get_src_port(server)) == 7471);
	EQUAL(rdma_accept(with_qp(server, NULL), &(struct rdma_conn_param){ "grant", 6, 2, 1, 0, 0, 3, 0, 0 }), 0);
	EQUAL(rdma_ack_cm_event(event), 0);

	event = next_event(client->channel, EVENT(ESTABLISHED));
	CHECK(event->param.conn.private_data_len == 196 && !strcmp(event->param.conn.private_data, "grant"));
	EQUAL(rdma_ack_cm_event(event), 0);
	EQUAL(expect(server, EVENT(ESTABLISHED)), 0);
	EQUAL(client->qp->state, IBV_QPS_RTS);
	struct ibv_qp_attr ours = query(client->qp), theirs = query(server->qp);
	CHECK(ours.max_rd_atomic == 2 && ours.max_dest_rd_atomic == 1 && ours.rnr_retry == 3 && ours.timeout == 21);
	CHECK(theirs.max_rd_atomic == 1 && theirs.max_dest_rd_atomic == 2 && theirs.rnr_retry == 6);
	CHECK(theirs.retry_cnt == 5 && theirs.ah_attr.grh.traffic_class == 0x60);
	send_greeting(client, server);
	send_greeting(server, client);

	EQUAL(rdma_disconnect(client), 0);
	EQUAL(query(client->qp).qp_state, IBV_QPS_ERR);
	EQUAL(expect(server, EVENT(DISCONNECTED)), 0);
	EQUAL(rdma_disconnect(server), 0);
	EQUAL(expect(client, EVENT(DISCONNECTED)), 0);
	EQUAL(expect(client, EVENT(TIMEWAIT_EXIT)), 0);
}

void a_rejection_gives_its_reason_and_fails_the_qp(void)
{
	struct rdma_cm_id *early = new_client(), *client = new_client();
	EQUAL(rdma_connect(early, NULL), 0);
	EQUAL(expect(early, EVENT(REJECTED)), NO_LISTENER);

	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0);
	EQUAL(rdma_connect(client, NULL), 0);
	EQUAL(rdma_reject(next_request(listener->channel), "busy", 5), 0);
	struct rdma_cm_event *event = next_event(client->channel, EVENT(REJECTED));
	CHECK(event->status == REFUSED_BY_PROGRAM && !strcmp(event->param.conn.private_data, "busy"));
	EQUAL(query(client->qp).qp_state, IBV_QPS_ERR);
}

void destroying_a_listener_rejects_the_requests_that_wait(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0), *client = new_client();
	struct rdma_event_channel *channel = listener->channel;
	EQUAL(rdma_connect(client, NULL), 0);
	CHECK(readable(channel->fd, -1));
	EQUAL(rdma_destroy_id(listener), 0);
	CHECK(!readable(channel->fd, 0));
	EQUAL(expect(client, EVENT(REJECTED)), REFUSED_BY_PROGRAM);
}

void a_request_past_the_backlog_comes_when_there_is_room(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 1), *first = new_client(), *second = new_client();
	EQUAL(rdma_connect(first, NULL), 0);
	EQUAL(rdma_connect(second, NULL), 0);
	CHECK(next_request(listener->channel) != next_request(listener->channel));
}

static void ready(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = { .qp_state = state };
		int mask;
		EQUAL(rdma_init_qp_attr(id, &attr, &mask), 0);
		EQUAL(ibv_modify_qp(qp, &attr, mask), 0);
	}
}

void a_program_may_keep_its_qps_to_itself(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0), *client = resolved(new_id(new_channel(), RDMA_PS_TCP));
	struct node *a = node_with(IBV_QPT_RC), *b = node_with(IBV_QPT_RC);
	struct ibv_ece options = { .vendor_id = 0x123456, .options = 9 }, seen;
	EQUAL(rdma_set_local_ece(client, &options), 0);
	EQUAL(rdma_connect(client, &(struct rdma_conn_param){ .qp_num = a->qp->qp_num }), 0);
	struct rdma_cm_id *server = next_request(listener->channel);
	CHECK(!rdma_get_remote_ece(server, &seen) && seen.vendor_id == 0x123456 && seen.options == 9);
	ready(server, b->qp);
	EQUAL(rdma_accept(server, &(struct rdma_conn_param){ .qp_num = b->qp->qp_num }), 0);
	EQUAL(expect(client, EVENT(CONNECT_RESPONSE)), 0);
	ready(client, a->qp);
	exchange(a, b);

	EQUAL(rdma_notify(server, IBV_EVENT_COMM_EST), 0);
	EQUAL(expect(server, EVENT(ESTABLISHED)), 0);
	FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);
	EQUAL(rdma_establish(client), 0);
	EQUAL(rdma_destroy_id(client), 0);
	EQUAL(expect(server, EVENT(DISCONNECTED)), 0);
}

void a_datagram_service_answers_with_its_qp_or_a_status(void)
{
	struct rdma_cm_id *early = with_qp(resolved(new_id(new_channel(), RDMA_PS_UDP)), NULL);
	EQUAL(rdma_connect(early, NULL), 0);
	EQUAL(expect(early, EVENT(UNREACHABLE)), 1);

	struct rdma_cm_id *listener = listener_in(RDMA_PS_UDP, 0);
	struct rdma_cm_id *client = with_qp(resolved(new_id(new_channel(), RDMA_PS_UDP)), NULL);
	EQUAL(rdma_connect(client, &(struct rdma_conn_param){ .private_data = "ask", .private_data_len = 4 }), 0);
	struct rdma_cm_event *request = next_event(listener->channel, EVENT(CONNECT_REQUEST));
	CHECK(request->param.ud.private_data_len == 180 && !strcmp(request->param.ud.private_data, "ask"));
	EQUAL(rdma_accept(with_qp(request->id, NULL), NULL), 0);
	struct rdma_ud_param *found = &next_event(client->channel, EVENT(ESTABLISHED))->param.ud;
	CHECK(found->qp_num == request->id->qp->qp_num && found->qkey == RDMA_UDP_QKEY);
	CHECK(!memcmp(&found->ah_attr.grh.dgid, &client->route.addr.addr.ibaddr.dgid, 16));
	CHECK(ibv_create_ah(client->pd, &found->ah_attr));
}

void a_port_is_held_until_its_id_goes(void)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *first = new_id(channel, RDMA_PS_TCP), *second = new_id(channel, RDMA_PS_TCP);
	EQUAL(rdma_bind_addr(first, server_address()), 0);
	FAILS(rdma_bind_addr(second, server_address()), EADDRINUSE);
	EQUAL(rdma_bind_addr(new_id(channel, RDMA_PS_UDP), server_address()), 0);
	EQUAL(rdma_destroy_id(first), 0);
	EQUAL(rdma_bind_addr(second, server_address()), 0);
}

void ids_that_reuse_an_address_share_it_until_one_listens(void)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *ids[3];
	for (int i = 0; i < 3; i++)
		set_flag(ids[i] = new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR);
	CHECK(!rdma_bind_addr(ids[0], server_address()) && !rdma_bind_addr(ids[1], server_address()));
	FAILS(rdma_listen(ids[0], 0), EADDRINUSE);
	EQUAL(rdma_destroy_id(ids[1]), 0);
	EQUAL(rdma_listen(ids[0], 0), 0);
	FAILS(rdma_bind_addr(ids[2], server_address()), EADDRINUSE);
}

void the_ipv6_wildcard_takes_ipv4_unless_told_not_to(void)
{
	struct rdma_cm_id *both = new_id(new_channel(), RDMA_PS_TCP), *client = new_client();
	CHECK(!rdma_bind_addr(both, address("::", "7471")) && !rdma_listen(both, 0) && !both->verbs);
	EQUAL(rdma_connect(client, NULL), 0);
	EQUAL(rdma_get_peer_addr(next_request(both->channel))->sa_family, server_address()->sa_family);
	EQUAL(rdma_destroy_id(both), 0);

	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *v4 = new_id(channel, RDMA_PS_TCP), *v6 = new_id(channel, RDMA_PS_TCP);
	set_flag(v6, RDMA_OPTION_ID_AFONLY);
	CHECK(!rdma_bind_addr(v6, address("::", "7471")) && !rdma_listen(v6, 0));
	CHECK(!rdma_bind_addr(v4, address("0.0.0.0", "7471")) && !rdma_listen(v4, 0));
	EQUAL(rdma_connect(new_client(), NULL), 0);
	CHECK(next_event(channel, EVENT(CONNECT_REQUEST))->listen_id == (server_address()->sa_family == AF_INET ? v4 : v6));
}

void port_zero_gets_a_port_that_can_be_reached(void)
{
	struct rdma_cm_id *listener = new_id(new_channel(), RDMA_PS_TCP);
	CHECK(!rdma_bind_addr(listener, address(getenv("ADDRESS"), "0")) && !rdma_listen(listener, 0));
	((struct sockaddr_in *)server_address())->sin_port = rdma_get_src_port(listener);
	EQUAL(rdma_connect(new_client(), NULL), 0);
	next_request(listener->channel);
}

void a_channel_is_readable_while_it_holds_an_event(void)
{
	struct rdma_event_channel *channel = new_channel(), *other = new_channel();
	struct rdma_cm_id *ids[3];
	struct rdma_cm_event *event;
	CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK) && fcntl(channel->fd, F_GETFD) == FD_CLOEXEC);
	FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
	for (int i = 0; i < 3; i++)
		EQUAL(rdma_resolve_addr(ids[i] = new_id(channel, RDMA_PS_TCP), NULL, server_address(), 2000), 0);
	CHECK(readable(channel->fd, -1));
	EQUAL(rdma_destroy_id(ids[1]), 0);
	CHECK(!rdma_migrate_id(ids[2], other) && ids[2]->channel == other);
	EQUAL(expect(ids[2], EVENT(ADDR_RESOLVED)), 0);
	EQUAL(expect(ids[0], EVENT(ADDR_RESOLVED)), 0);
	CHECK(!readable(channel->fd, 0) && !readable(other->fd, 0));
}

static void *destroy(void *id)
{
	EQUAL(rdma_destroy_id(id), 0);
	return NULL;
}

void destroying_an_id_waits_for_its_events_to_be_acknowledged(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0), *client = new_client();
	EQUAL(rdma_connect(client, NULL), 0);
	struct rdma_cm_event *event = next_event(listener->channel, EVENT(CONNECT_REQUEST));
	/* A request is the listener's event, so its own id can go at once. */
	EQUAL(rdma_destroy_id(event->id), 0);
	EQUAL(expect(client, EVENT(REJECTED)), REFUSED_BY_PROGRAM);
	pthread_t thread;
	EQUAL(pthread_create(&thread, NULL, destroy, listener), 0);
	do {
		client = new_client();
		EQUAL(rdma_connect(client, NULL), 0);
	} while (expect(client, EVENT(REJECTED)) != NO_LISTENER);
	EQUAL(pthread_tryjoin_np(thread, NULL), EBUSY);
	CHECK(!rdma_ack_cm_event(event) && !pthread_join(thread, NULL));
}

static void *wait_for_ever(void *channel)
{
	rdma_get_cm_event(channel, &(struct rdma_cm_event *){ NULL });
	return NULL;
}

static void ignore(int signal)
{
	(void)signal;
}

void a_wait_ends_with_a_signal_or_a_cancellation(void)
{
	struct rdma_event_channel *channel = new_channel();
	pthread_t thread;
	void *result;
	EQUAL(pthread_create(&thread, NULL, wait_for_ever, channel), 0);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	resolved(new_id(channel, RDMA_PS_TCP));

	EQUAL(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL), 0);
	EQUAL(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 10000 }, { 0, 10000 } }, NULL), 0);
	FAILS(rdma_get_cm_event(channel, &(struct rdma_cm_event *){ NULL }), EINTR);
}

void a_synchronous_id_holds_the_event_of_its_last_call(void)
{
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP }, *info;
	struct ibv_qp_init_attr attributes = { .cap = { 2, 2, 1, 1, 0 } };
	struct rdma_cm_id *id;
	EQUAL(rdma_getaddrinfo(getenv("ADDRESS"), "7471", &hints, &info), 0);
	CHECK(info->ai_qp_type == IBV_QPT_RC && info->ai_family == server_address()->sa_family);
	EQUAL(rdma_create_ep(&id, info, NULL, &attributes), 0);
	rdma_freeaddrinfo(info);
	CHECK(id->qp && id->send_cq && id->event->event == EVENT(ROUTE_RESOLVED));
	FAILS(rdma_connect(id, NULL), ECONNREFUSED);
	CHECK(id->event->event == EVENT(REJECTED) && id->event->status == NO_LISTENER);
	rdma_destroy_ep(id);
}

void a_qp_takes_the_srq_of_its_id(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0), *client = new_client();
	EQUAL(rdma_connect(client, NULL), 0);
	struct rdma_cm_id *server = next_request(listener->channel);
	EQUAL(rdma_create_srq(server, NULL, &(struct ibv_srq_init_attr){ .attr = { 2, 1, 0 } }), 0);
	CHECK(with_qp(server, NULL)->qp->srq == server->srq && !rdma_accept(server, NULL));
	EQUAL(next_event(client->channel, EVENT(ESTABLISHED))->param.conn.srq, 1);
	send_greeting(client, server);
	rdma_destroy_ep(server);
}

/* These calls are newer than Debian's header. */
void names_resolve_and_programs_write_events_in_order(void)
{
	enum { ADDRINFO_RESOLVED = 16, USER = 18 };
	int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) = dlsym(RTLD_DEFAULT, "rdma_write_cm_event");
	int (*resolve)(struct rdma_cm_id *, char *, char *, void *) = dlsym(RTLD_DEFAULT, "rdma_resolve_addrinfo");
	int (*fetch)(struct rdma_cm_id *, struct rdma_addrinfo **) = dlsym(RTLD_DEFAULT, "rdma_query_addrinfo");
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	struct rdma_addrinfo *info;
	FAILS(fetch(id, &info), ENOENT);
	FAILS(write_event(id, EVENT(ESTABLISHED), 0, 0), EINVAL);
	CHECK(!resolve(id, getenv("ADDRESS"), "7471", NULL) && !write_event(id, USER, 5, 1ULL << 40));
	EQUAL(expect(id, (int)ADDRINFO_RESOLVED), 0);
	CHECK(!fetch(id, &info) && !memcmp(info->ai_dst_addr, server_address(), info->ai_dst_len));
	struct rdma_cm_event *event = next_event(id->channel, (int)USER);
	CHECK(event->status == 5 && !memcmp(&event->param, &(uint64_t){ 1ULL << 40 }, 8));
}

/* Only a connection made in the background has the system's library wait on one of our ids by itself. */
void an_rsocket_connects_without_blocking(void)
{
	int family = server_address()->sa_family;
	int listener = rsocket(family, SOCK_STREAM, 0), client = rsocket(family, SOCK_STREAM, 0);
	socklen_t length = family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
	CHECK(!rbind(listener, server_address(), length) && !rlisten(listener, 1) && !rfcntl(client, F_SETFL, O_NONBLOCK));
	CHECK(!rconnect(client, server_address(), length) || errno == EINPROGRESS);
	struct pollfd writable = { client, POLLOUT, 0 };
	CHECK(rpoll(&writable, 1, -1) == 1 && writable.revents == POLLOUT);
	int server = raccept(listener, NULL, NULL);
	char received[6];
	EQUAL(rsend(client, "hello", 6, 0), 6);
	CHECK(rrecv(server, received, 6, MSG_WAITALL) == 6 && !strcmp(received, "hello"));
}

void calls_out_of_turn_are_invalid(void)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	struct rdma_conn_param param = { 0 };
	char data[57] = "";
	FAILS(rdma_disconnect(id), EINVAL);
	FAILS(rdma_reject(id, NULL, 0), EINVAL);
	FAILS(rdma_get_request(id, &id), EINVAL);
	FAILS(rdma_bind_addr(id, &(struct sockaddr){ .sa_family = AF_UNIX }), EINVAL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, data, 4), EINVAL);
	FAILS(rdma_set_option(id, 7, 0, data, 4), ENOSYS);
	resolved(id);
	FAILS(rdma_bind_addr(id, server_address()), EINVAL);
	FAILS(rdma_listen(id, 0), EINVAL);
	FAILS(rdma_accept(id, &param), EINVAL);
	FAILS(rdma_connect(id, NULL), EINVAL);
	FAILS(rdma_connect(id, &(struct rdma_conn_param){ .initiator_depth = 200 }), EINVAL);
	FAILS(rdma_connect(id, &(struct rdma_conn_param){ .private_data = data, .private_data_len = 57 }), EINVAL);
	FAILS(rdma_leave_multicast(id, address("239.1.1.1", "0")), EADDRNOTAVAIL);
}

static void on_alarm(int signal)
{
	(void)signal;
}

/* As the event thread of rping can, which would take a failure for the program's. */
void a_wait_that_comes_just_after_the_channel_has_gone_does_not_fail(void)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_event *event;
	rdma_destroy_event_channel(channel);
	for (int i = 0; i < 100; i++)
		rdma_destroy_event_channel(new_channel());
	EQUAL(rdma_resolve_addr(new_id(new_channel(), RDMA_PS_TCP), NULL, server_address(), 2000), 0);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_alarm }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 20000 }, { 0, 20000 } }, NULL);
	EQUAL(rdma_get_cm_event(channel, &event), -1);
	EQUAL(errno, EINTR);
}

void a_request_has_no_event_until_it_is_accepted(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0), *client = new_client();
	EQUAL(rdma_connect(client, NULL), 0);
	struct rdma_cm_id *abandoned = with_qp(next_request(listener->channel), NULL);
	rdma_destroy_ep(client);
	/* This request follows the first client's REJ. */
	EQUAL(rdma_connect(client = new_client(), NULL), 0);
	struct rdma_cm_id *accepted = with_qp(next_request(listener->channel), NULL);
	FAILS(rdma_accept(abandoned, NULL), EINVAL);
	EQUAL(rdma_accept(accepted, NULL), 0);
	rdma_destroy_ep(client);
	struct rdma_cm_event *event = next_event(listener->channel, EVENT(REJECTED));
	CHECK(event->id == accepted && event->param.conn.private_data_len == 148);
	CHECK(!memcmp(event->param.conn.private_data, (char[148]){ 0 }, 148));
}

void destroying_a_channel_destroys_its_ids(void)
{
	struct rdma_cm_id *listener = listener_in(RDMA_PS_TCP, 0), *client = new_client();
	EQUAL(rdma_connect(client, NULL), 0);
	struct rdma_cm_id *server = with_qp(next_request(listener->channel), NULL);
	CHECK(!rdma_accept(server, NULL) && !expect(client, EVENT(ESTABLISHED)) && !expect(server, EVENT(ESTABLISHED)));
	int fd = listener->channel->fd;
	rdma_destroy_event_channel(listener->channel);
	FAILS(fcntl(fd, F_GETFD), EBADF);
	CHECK(!next_event(client->channel, EVENT(DISCONNECTED))->param.conn.private_data);
	listener_in(RDMA_PS_TCP, 0);
	rdma_destroy_ep(server);
	EQUAL(rdma_destroy_id(listener), 0);
}

void a_conflict_with_a_wildcard_has_its_own_error(void)
{
	struct sockaddr *both[] = { address("::", "7471"), server_address() };
	for (int first = 0; first < 2; first++) {
		struct rdma_cm_id *holder = new_id(new_channel(), RDMA_PS_TCP);
		EQUAL(rdma_bind_addr(holder, both[first]), 0);
		FAILS(rdma_bind_addr(new_id(holder->channel, RDMA_PS_TCP), both[!first]), EADDRNOTAVAIL);
		FAILS(rdma_bind_addr(new_id(holder->channel, RDMA_PS_TCP), both[0]), EADDRNOTAVAIL);
		EQUAL(rdma_destroy_id(holder), 0);
	}
}

void the_default_pd_goes_with_the_last_id(void)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *first = resolved(new_id(channel, RDMA_PS_TCP)), *second = resolved(new_id(channel, RDMA_PS_TCP));
	struct ibv_pd *pd = first->pd;
	uint32_t handle = pd->handle;
	CHECK(second->pd == pd && !rdma_destroy_id(first));
	struct ibv_mr *mr = ibv_reg_mr(pd, &handle, sizeof(handle), 0);
	CHECK(mr && !rdma_destroy_id(second));
	/* The region has kept it. */
	CHECK((first = resolved(new_id(channel, RDMA_PS_TCP)))->pd->handle == handle);
	CHECK(!ibv_dereg_mr(mr) && !rdma_destroy_id(first));
	CHECK(resolved(new_id(channel, RDMA_PS_TCP))->pd->handle != handle);
}

/* At a cost that grew with their number, this would pass the test's limit. */
void many_ids_with_unread_events_on_one_port_are_destroyed_one_by_one(void)
{
	enum { COUNT = 50000 };
	static struct rdma_cm_id *ids[COUNT];
	struct rdma_event_channel *channel = new_channel();
	for (int i = 0; i < COUNT; i++) {
		set_flag(ids[i] = new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR);
		EQUAL(rdma_resolve_addr(ids[i], server_address(), server_address(), 2000), 0);
	}
	for (int i = 1; i < COUNT; i++)
		EQUAL(rdma_destroy_id(ids[i]), 0);
	EQUAL(expect(ids[0], EVENT(ADDR_RESOLVED)), 0);
	CHECK(!readable(channel->fd, 0));
}
