/* What a program sees of the network under its devices. */
#include "fixture.h"

/* Prints each event of the port, with the port's state and GIDs as they then are. */
void watch(void)
{
	struct ibv_context *context = open_device();
	for (puts("watching");;) {
		fflush(stdout);
		struct ibv_async_event event;
		struct ibv_port_attr port;
		struct ibv_gid_entry gids[16];
		EQUAL(ibv_get_async_event(context, &event), 0);
		EQUAL(event.element.port_num, 1);
		EQUAL(ibv_query_port(context, 1, &port), 0);
		printf("%s: %s", ibv_event_type_str(event.event_type), ibv_port_state_str(port.state));
		for (ssize_t count = ibv_query_gid_table(context, gids, 16, 0), index = 0; index < count; index++)
			printf(" %s", inet_ntop(AF_INET6, &gids[index].gid, (char[INET6_ADDRSTRLEN]){ 0 }, INET6_ADDRSTRLEN));
		puts(".");
		ibv_ack_async_event(&event);
	}
}

/* The receiver's GRH shows what the IP header held, on each of the first two GIDs. */
void class_and_hops(void)
{
	struct node *a = node_with(IBV_QPT_UD), *b = node_with(IBV_QPT_UD);
	join(a, b);
	for (int gid = 0; gid < 2; gid++) {
		struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = gid, .hop_limit = 9, .traffic_class = 0x68 } };
		EQUAL(ibv_query_gid(a->context, 1, gid, &path.grh.dgid), 0);
		struct ibv_ah *ah = ibv_create_ah(a->pd, &path);
		post_receive(b);
		EQUAL(post(a, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .wr.ud = { ah, b->qp->qp_num, QKEY } }, 64), 0);
		success(b);
		const uint8_t *grh = (uint8_t *)b->memory;
		EQUAL((gid ? grh[21] : grh[0] << 4 | grh[1] >> 4) & 0xfc, 0x68);
		EQUAL(grh[gid ? 28 : 7], 9);
	}
}

/* Waits for the address at GID index 2 to go. The one at index 3 must stay there. */
void index_2_goes(void)
{
	struct node *node = open_node();
	struct ibv_async_event event;
	struct ibv_gid_entry before, after, table[4];
	EQUAL(ibv_query_gid_ex(node->context, 1, 3, &before, 0), 0);
	puts("open");
	fflush(stdout);
	EQUAL(ibv_get_async_event(node->context, &event), 0);
	EQUAL(event.event_type, IBV_EVENT_GID_CHANGE);
	EQUAL(ibv_query_gid_ex(node->context, 1, 2, &after, 0), ENODATA);
	EQUAL(ibv_query_gid_ex(node->context, 1, 3, &after, 0), 0);
	CHECK(!memcmp(&before, &after, sizeof(after)));
	CHECK(ibv_query_gid_table(node->context, table, 4, 0) == 3 && table[2].gid_index == 3);
	CHECK(access("/sys/class/infiniband/rxe0/ports/1/gid_attrs/types/2", F_OK));
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh.sgid_index = 2 };
	EQUAL(inet_pton(AF_INET6, "2001:db8::2", &path.grh.dgid), 1);
	REFUSED(ibv_create_ah(node->pd, &path), EINVAL);
}

/* Joins the multicast group in GROUP, and makes an address handle for it. */
void group(void)
{
	struct node *node = node_with(IBV_QPT_UD);
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1 };
	EQUAL(inet_pton(AF_INET6, getenv("GROUP"), &path.grh.dgid), 1);
	EQUAL(ibv_attach_mcast(node->qp, &path.grh.dgid, 0), 0);
	CHECK(ibv_create_ah(node->pd, &path));
}
