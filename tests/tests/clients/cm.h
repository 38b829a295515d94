/* What the clients of the connection manager share. ADDRESS in the environment is the listener's. */
#include "fixture.h"
#include <netdb.h>
#include <rdma/rdma_verbs.h>

#define FAILS(call, error) (EQUAL(call, -1), EQUAL(errno, error))
#define EVENT(name) RDMA_CM_EVENT_##name

enum { NO_LISTENER = 8, REFUSED_BY_PROGRAM = 28 };

static inline struct sockaddr *address(const char *host, const char *port)
{
	struct addrinfo *found;
	EQUAL(getaddrinfo(host, port, &(struct addrinfo){ .ai_flags = AI_NUMERICHOST }, &found), 0);
	return found->ai_addr;
}

static inline struct sockaddr *server_address(void)
{
	static struct sockaddr *found;
	return found ?: (found = address(getenv("ADDRESS"), "7471"));
}

static inline struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	CHECK(channel);
	return channel;
}

static inline struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	EQUAL(rdma_create_id(channel, &id, NULL, space), 0);
	return id;
}

static inline struct rdma_cm_event *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	EQUAL(rdma_get_cm_event(channel, &event), 0);
	EQUAL(event->event, type);
	return event;
}

/* Takes the next event, which must be of this type, and gives its status. */
static inline int expect(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = next_event(id->channel, type);
	int status = event->status;
	CHECK(event->id == id);
	EQUAL(rdma_ack_cm_event(event), 0);
	return status;
}

static inline struct rdma_cm_id *listener_in(enum rdma_port_space space, int backlog)
{
	struct rdma_cm_id *id = new_id(new_channel(), space);
	EQUAL(rdma_bind_addr(id, server_address()), 0);
	EQUAL(rdma_listen(id, backlog), 0);
	return id;
}

static inline struct rdma_cm_id *resolved(struct rdma_cm_id *id)
{
	EQUAL(rdma_resolve_addr(id, NULL, server_address(), 2000), 0);
	EQUAL(expect(id, EVENT(ADDR_RESOLVED)), 0);
	EQUAL(rdma_resolve_route(id, 2000), 0);
	EQUAL(expect(id, EVENT(ROUTE_RESOLVED)), 0);
	return id;
}

/* Gives the id a QP, and CQs of the library's making unless `cq` is given. */
static inline struct rdma_cm_id *with_qp(struct rdma_cm_id *id, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr attributes = {
		.send_cq = cq, .recv_cq = cq, .cap = { 2, 2, 1, 1, 0 }, .qp_type = id->qp_type, .sq_sig_all = 1,
	};
	EQUAL(rdma_create_qp(id, NULL, &attributes), 0);
	return id;
}

static inline struct rdma_cm_id *new_client(void)
{
	return with_qp(resolved(new_id(new_channel(), RDMA_PS_TCP)), NULL);
}

static inline struct rdma_cm_id *next_request(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event = next_event(channel, EVENT(CONNECT_REQUEST));
	struct rdma_cm_id *id = event->id;
	EQUAL(rdma_ack_cm_event(event), 0);
	return id;
}
