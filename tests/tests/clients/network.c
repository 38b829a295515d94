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

static void send_datagram(struct node *from, struct ibv_ah_attr path, uint32_t qp_num, uint32_t length)
{
	struct ibv_sge sge = span(from, length);
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad;
	CHECK(wr.wr.ud.ah = ibv_create_ah(from->pd, &path));
	wr.wr.ud.remote_qpn = qp_num;
	wr.wr.ud.remote_qkey = QKEY;
	EQUAL(ibv_post_send(from->qp, &wr, &bad), 0);
}

/* Of two members of the group in GROUP, one blocks its own multicast. Messages are told apart by their lengths. */
void own_multicast(void)
{
	struct node *blocker = open_node(), *plain = node_with(IBV_QPT_UD);
	struct ibv_qp_init_attr_ex attributes = qp_attributes(blocker, IBV_QPT_UD);
	attributes.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
	attributes.create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB | IBV_QP_CREATE_SCATTER_FCS;
	REFUSED(ibv_create_qp_ex(blocker->context, &attributes), EOPNOTSUPP);
	attributes.create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB;
	create_qp(blocker, attributes);
	join(blocker, plain);
	struct ibv_ah_attr group = { .is_global = 1, .port_num = 1 };
	EQUAL(inet_pton(AF_INET6, getenv("GROUP"), &group.grh.dgid), 1);
	for (int each = 0; each < 2; each++) {
		EQUAL(ibv_attach_mcast((each ? plain : blocker)->qp, &group.grh.dgid, 0), 0);
		post_receive(blocker);
		post_receive(plain);
	}
	send_datagram(blocker, group, 0xffffff, 1);
	EQUAL(success(plain).byte_len, 40 + 1);
	send_datagram(plain, group, 0xffffff, 2);
	EQUAL(success(plain).byte_len, 40 + 2);
	EQUAL(success(blocker).byte_len, 40 + 2);
	send_datagram(blocker, this_host(blocker), blocker->qp->qp_num, 3);
	EQUAL(success(blocker).byte_len, 40 + 3);
}

/* Sends a packet to 192.0.2.2 from each of 32 UC QPs. Eight have each flow label, and send it as their PSN. */
void flow_labels(void)
{
	for (int index = 0; index < 32; index++) {
		struct node *node = node_with(IBV_QPT_UC);
		uint32_t label = 0x100 * (1 + index / 8);
		struct ibv_qp_attr attr = {
			.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = 0x8000, .sq_psn = label,
			.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = GID, .flow_label = label } },
		};
		EQUAL(inet_pton(AF_INET6, "::ffff:192.0.2.2", &attr.ah_attr.grh.dgid), 1);
		EQUAL(ibv_modify_qp(node->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), 0);
		attr.qp_state = IBV_QPS_RTR;
		EQUAL(ibv_modify_qp(node->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN), 0);
		attr.qp_state = IBV_QPS_RTS;
		EQUAL(ibv_modify_qp(node->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN), 0);
		/* Without a label, the size of the first packet would decide how the port is chosen. */
		EQUAL(post(node, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, index % 2 ? 1024 : 8), 0);
		success(node);
	}
}

void datagrams_over_the_mtu(void)
{
	struct node *node = node_with(IBV_QPT_UD);
	struct ibv_ah_attr path = this_host(node);
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .wr.ud = { ibv_create_ah(node->pd, &path), node->qp->qp_num, QKEY } };
	connect_to(node, 0);
	for (int count = 0; count < 100; count++) {
		EQUAL(post(node, wr, 2048), 0);
		success(node);
	}
}
