/* Programs on several devices, or on LIDs. */
#include "cm.h"

static struct ibv_context *open_nth(int index)
{
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);
	CHECK(index < count);
	struct ibv_context *context = ibv_open_device(devices[index]);
	ibv_free_device_list(devices);
	return context;
}

static struct node *node_on(int index, enum ibv_qp_type type)
{
	struct node *node = calloc(1, sizeof(*node));
	CHECK(node->context = open_nth(index));
	node->memory = map(SIZE, PROT_READ | PROT_WRITE);
	CHECK(node->pd = ibv_alloc_pd(node->context));
	CHECK(node->mr = ibv_reg_mr(node->pd, node->memory, SIZE, ALL_ACCESS));
	CHECK(node->cq = ibv_create_cq(node->context, 2 * DEPTH, node, NULL, 0));
	create_qp(node, qp_attributes(node, type));
	connect_to(node, 0);
	return node;
}

static struct ibv_ah *way(struct node *from, struct node *to)
{
	struct ibv_ah_attr path = this_host(to);
	return ibv_create_ah(from->pd, &path);
}

static void send_by(struct node *from, struct ibv_ah *ah, struct node *to)
{
	CHECK(ah);
	EQUAL(post(from, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { ah, to->qp->qp_num, QKEY } }, 64), 0);
	success(from);
}

/* For each line of input, each of three devices sends a datagram to each other. What was dropped is in their counters. */
void among_three(void)
{
	struct node *nodes[] = { node_on(0, IBV_QPT_UD), node_on(1, IBV_QPT_UD), node_on(2, IBV_QPT_UD) };
	for (int round = 0; printf("round %d\n", round), fflush(stdout), getchar() != EOF; round++)
		for (int from = 0; from < 3; from++)
			for (int to = 0; to < 3; to++)
				if (from != to)
					send_by(nodes[from], way(nodes[from], nodes[to]), nodes[to]);
}

static uint16_t lid_of(struct node *node)
{
	struct ibv_port_attr port;
	EQUAL(ibv_query_port(node->context, 1, &port), 0);
	EQUAL(port.link_layer, IBV_LINK_LAYER_INFINIBAND);
	return port.lid;
}

void answering_by_lid(void)
{
	struct node *a = node_on(1, IBV_QPT_UD), *b = node_on(0, IBV_QPT_UD);
	CHECK(lid_of(a) == 2 && lid_of(b) == 1);
	REFUSED(ibv_create_ah(a->pd, &(struct ibv_ah_attr){ .dlid = 0, .port_num = 1 }), EINVAL);
	post_receive(a);
	post_receive(b);
	send_by(a, ibv_create_ah(a->pd, &(struct ibv_ah_attr){ .dlid = lid_of(b), .port_num = 1 }), b);
	struct ibv_wc wc = success(b);
	CHECK(wc.slid == lid_of(a) && !(wc.wc_flags & IBV_WC_GRH) && wc.byte_len == 40 + 64);
	send_by(b, ibv_create_ah_from_wc(b->pd, &wc, NULL, 1), a);
	EQUAL(success(a).slid, lid_of(b));

	post_receive(b);
	send_by(a, way(a, b), b);
	CHECK(success(b).wc_flags & IBV_WC_GRH);
}

enum { CALLS = 12, BY_LID = 8 };

/* Answers the datagrams of call_echo. The first BY_LID come back to back and have no GRH. */
void echo(void)
{
	struct node *node = node_with(IBV_QPT_UD);
	connect_to(node, 0);
	for (int call = 0; call < CALLS; call++)
		post_receive(node);
	printf("%u %u\n", lid_of(node), node->qp->qp_num);
	fflush(stdout);
	struct ibv_wc calls[CALLS];
	for (int call = 0; call < CALLS; call++) {
		calls[call] = success(node);
		EQUAL(calls[call].slid, calls[0].slid);
		EQUAL(calls[call].wc_flags & IBV_WC_GRH, call < BY_LID ? 0 : IBV_WC_GRH);
	}
	for (int call = 0; call < CALLS; call++) {
		struct ibv_ah *back = ibv_create_ah_from_wc(node->pd, &calls[call], (struct ibv_grh *)node->memory, 1);
		CHECK(back);
		EQUAL(post(node, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { back, calls[call].src_qp, QKEY } }, 64), 0);
		success(node);
	}
	printf("the caller has LID %u\n", calls[0].slid);
}

/* PEER has the first line that echo has printed. Both hosts are in one /16. */
void call_echo(void)
{
	unsigned lid, qp_num;
	EQUAL(sscanf(getenv("PEER"), "%u %u", &lid, &qp_num), 2);
	struct node *node = node_with(IBV_QPT_UD);
	connect_to(node, 0);
	REFUSED(ibv_create_ah(node->pd, &(struct ibv_ah_attr){ .dlid = 0xc000, .port_num = 1 }), EINVAL);
	struct ibv_ah_attr path = { .dlid = lid, .port_num = 1 };
	EQUAL(ibv_query_gid(node->context, 1, 0, &path.grh.dgid), 0);
	path.grh.dgid.raw[14] = lid >> 8;
	path.grh.dgid.raw[15] = lid;
	for (int call = 0; call < CALLS; call++) {
		/* The lowest hop limits, which are the likeliest to be taken for a missing GRH. */
		path.is_global = call >= BY_LID;
		path.grh.hop_limit = call - BY_LID;
		struct ibv_ah *ah = ibv_create_ah(node->pd, &path);
		CHECK(ah);
		post_receive(node);
		EQUAL(post(node, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { ah, qp_num, QKEY } }, 64), 0);
	}
	for (int answers = 0; answers < CALLS;) {
		struct ibv_wc wc = success(node);
		if (wc.opcode == IBV_WC_RECV) {
			EQUAL(wc.slid, lid);
			EQUAL(wc.wc_flags & IBV_WC_GRH, answers++ < BY_LID ? 0 : IBV_WC_GRH);
		}
	}
}

/* Prints the LID at the start and at each IBV_EVENT_LID_CHANGE, and whether LID 2 can be addressed. */
void watch_lid(void)
{
	struct node *node = open_node();
	for (;;) {
		struct ibv_ah *ah = ibv_create_ah(node->pd, &(struct ibv_ah_attr){ .dlid = 2, .port_num = 1 });
		printf("LID %u, %s\n", lid_of(node), ah ? "usable" : "not usable");
		fflush(stdout);
		struct ibv_async_event event;
		do {
			EQUAL(ibv_get_async_event(node->context, &event), 0);
			ibv_ack_async_event(&event);
		} while (event.event_type != IBV_EVENT_LID_CHANGE);
	}
}

static struct rdma_cm_id *connect_at(struct rdma_cm_id *listener, const char *host, struct rdma_cm_id **server)
{
	struct rdma_cm_id *client = new_id(new_channel(), RDMA_PS_TCP);
	EQUAL(rdma_resolve_addr(client, address("127.0.0.1", "0"), address(host, "7471"), 2000), 0);
	expect(client, EVENT(ADDR_RESOLVED));
	EQUAL(rdma_resolve_route(client, 2000), 0);
	expect(client, EVENT(ROUTE_RESOLVED));
	EQUAL(rdma_connect(with_qp(client, NULL), NULL), 0);
	*server = with_qp(next_request(listener->channel), NULL);
	EQUAL(rdma_accept(*server, NULL), 0);
	expect(client, EVENT(ESTABLISHED));
	expect(*server, EVENT(ESTABLISHED));
	return client;
}

void lids_of_a_connection(void)
{
	struct rdma_cm_id *listener = new_id(new_channel(), RDMA_PS_TCP), *server;
	EQUAL(rdma_bind_addr(listener, address("0.0.0.0", "7471")), 0);
	EQUAL(rdma_listen(listener, 0), 0);
	struct rdma_cm_id *client = connect_at(listener, "127.0.0.2", &server);
	CHECK(ntohs(client->route.path_rec->slid) == 1 && ntohs(client->route.path_rec->dlid) == 2);
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	EQUAL(ibv_query_qp(client->qp, &attr, IBV_QP_AV, &init), 0);
	EQUAL(attr.ah_attr.dlid, 2);
}

/* A wildcard listener has a connection on the second of two devices, which is then removed. */
void unplugged(void)
{
	struct rdma_cm_id *listener = new_id(new_channel(), RDMA_PS_TCP), *server;
	EQUAL(rdma_bind_addr(listener, address("0.0.0.0", "7471")), 0);
	EQUAL(rdma_listen(listener, 0), 0);
	connect_at(listener, "127.0.0.2", &server);
	struct ibv_context *context = server->verbs;
	CHECK(!strcmp(ibv_get_device_name(context->device), "rxe1"));
	EQUAL(rdma_post_recvv(server, (void *)77, NULL, 0), 0);
	puts("ready");
	fflush(stdout);

	struct ibv_async_event event;
	EQUAL(ibv_get_async_event(context, &event), 0);
	EQUAL(event.event_type, IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&event);
	expect(server, EVENT(DEVICE_REMOVAL));
	struct ibv_wc wc;
	CHECK(ibv_poll_cq(server->recv_cq, 1, &wc) == 1 && wc.wr_id == 77 && wc.status == IBV_WC_WR_FLUSH_ERR);
	REFUSED(ibv_alloc_pd(context), EIO);
	REFUSED(ibv_open_device(context->device), ENODEV);
	int count;
	ibv_free_device_list(ibv_get_device_list(&count));
	CHECK(count == 1 && access("/sys/class/infiniband/rxe1", F_OK));
	rdma_destroy_qp(server);
	EQUAL(rdma_destroy_id(server), 0);

	connect_at(listener, "127.0.0.1", &server);
}

static int count_devices(void)
{
	int count;
	ibv_free_device_list(ibv_get_device_list(&count));
	return count;
}

/* Closes its only device when that is removed, and opens it again when it is back. */
void replugged(void)
{
	PAIR(a, b);
	puts("ready");
	fflush(stdout);
	struct ibv_async_event event;
	EQUAL(ibv_get_async_event(a->context, &event), 0);
	EQUAL(event.event_type, IBV_EVENT_DEVICE_FATAL);
	close_node(a);
	close_node(b);
	EQUAL(count_devices(), 0);
	puts("closed");
	fflush(stdout);
	while (!count_devices())
		usleep(1000);
	PAIR(c, d);
	exchange(c, d);
}
