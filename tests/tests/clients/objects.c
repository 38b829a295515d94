/* Creating, querying and destroying objects. */
#include "fixture.h"

void an_object_in_use_is_busy(void)
{
	struct node *node = node_with(IBV_QPT_RC);
	EQUAL(ibv_dealloc_pd(node->pd), EBUSY);
	EQUAL(ibv_destroy_cq(node->cq), EBUSY);
	EQUAL(ibv_destroy_comp_channel(node->channel), EBUSY);

	struct ibv_qp *plain = node->qp;
	struct ibv_qp_init_attr_ex attributes = qp_attributes(node, IBV_QPT_RC);
	CHECK(attributes.srq = ibv_create_srq(node->pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } }));
	create_qp(node, attributes);
	EQUAL(ibv_destroy_srq(attributes.srq), EBUSY);
	EQUAL(ibv_destroy_qp(plain), 0);
	EQUAL(ibv_destroy_qp(node->qp), 0);
	EQUAL(ibv_destroy_srq(attributes.srq), 0);
	create_qp(node, qp_attributes(node, IBV_QPT_RC));
	close_node(node);
}

void null_and_foreign_arguments_are_invalid(void)
{
	struct node *node = node_with(IBV_QPT_RC), *other = open_node();
	REFUSED(ibv_open_device(NULL), EINVAL);
	REFUSED(ibv_alloc_pd(NULL), EINVAL);
	REFUSED(ibv_create_qp(node->pd, NULL), EINVAL);
	REFUSED(ibv_create_ah(node->pd, NULL), EINVAL);
	REFUSED(ibv_create_cq(node->context, -1, NULL, NULL, 0), EINVAL);
	REFUSED(ibv_create_cq(node->context, 1, NULL, NULL, node->context->num_comp_vectors), EINVAL);
	REFUSED(ibv_create_cq(node->context, 1, NULL, other->channel, 0), EINVAL);
	EQUAL(ibv_query_device(node->context, NULL), EINVAL);
	EQUAL(ibv_modify_qp(node->qp, NULL, IBV_QP_STATE), EINVAL);
	EQUAL(ibv_modify_qp(node->qp, &(struct ibv_qp_attr){ .qp_state = 99 }, IBV_QP_STATE), EINVAL);
	EQUAL(ibv_destroy_qp(NULL), EINVAL);
	EQUAL(ibv_destroy_qp((struct ibv_qp *)node->cq), EINVAL);
	EQUAL(ibv_poll_cq(node->cq, 1, NULL), -EINVAL);

	struct ibv_qp_init_attr_ex attributes = qp_attributes(node, IBV_QPT_RC);
	attributes.send_cq = other->cq;
	REFUSED(ibv_create_qp_ex(node->context, &attributes), EINVAL);
	attributes.send_cq = NULL;
	REFUSED(ibv_create_qp_ex(node->context, &attributes), EINVAL);
}

void what_the_device_lacks_is_unsupported(void)
{
	struct node *node = node_with(IBV_QPT_RC);
	struct ibv_qp_init_attr_ex raw = qp_attributes(node, IBV_QPT_RAW_PACKET);
	REFUSED(ibv_create_qp_ex(node->context, &raw), EOPNOTSUPP);
	REFUSED(ibv_create_wq(node->context, &(struct ibv_wq_init_attr){}), EOPNOTSUPP);
	REFUSED(ibv_create_flow(node->qp, &(struct ibv_flow_attr){}), EOPNOTSUPP);
	REFUSED(ibv_reg_dmabuf_mr(node->pd, 0, SIZE, 0, 0, 0), EOPNOTSUPP);
	REFUSED(ibv_import_pd(node->context, node->pd->handle), EOPNOTSUPP);
	EQUAL(ibv_query_ece(node->qp, &(struct ibv_ece){}), EOPNOTSUPP);
}

void the_limits_are_at_least_kernel_rxes_and_hold(void)
{
	struct node *node = open_node();
	struct ibv_device_attr limits;
	EQUAL(ibv_query_device(node->context, &limits), 0);
	CHECK(limits.max_cqe >= 4 << 20 && limits.max_qp_wr >= 1 << 20 && limits.max_srq_wr >= 1 << 20);
	CHECK(limits.max_sge >= 32 && limits.max_srq_sge >= 27 && limits.max_qp_rd_atom >= 128);
	CHECK(limits.max_qp >= 1048560 && limits.max_mr >= 524287 && limits.max_mw >= 524287);
	CHECK(limits.max_mcast_grp >= 8192 && limits.max_mcast_qp_attach >= 56);

	CHECK(ibv_create_cq(node->context, limits.max_cqe, NULL, NULL, 0));
	REFUSED(ibv_create_cq(node->context, limits.max_cqe + 1, NULL, NULL, 0), EINVAL);
	struct ibv_qp_init_attr_ex attributes = qp_attributes(node, IBV_QPT_RC);
	attributes.cap.max_send_wr = limits.max_qp_wr + 1;
	REFUSED(ibv_create_qp_ex(node->context, &attributes), EINVAL);
	attributes.cap.max_send_wr--;
	create_qp(node, attributes);
}

void a_query_gives_back_what_was_set(void)
{
	PAIR(a, b);
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	struct ibv_ah_attr path = this_host(a);
	EQUAL(ibv_query_qp(a->qp, &attr, IBV_QP_STATE, &init), 0);
	CHECK(attr.qp_state == IBV_QPS_RTS && a->qp->state == IBV_QPS_RTS && attr.dest_qp_num == b->qp->qp_num);
	CHECK(attr.path_mtu == IBV_MTU_1024 && attr.timeout == 17 && attr.retry_cnt == 7 && attr.max_rd_atomic == 4);
	CHECK(attr.ah_attr.grh.sgid_index == GID && !memcmp(&attr.ah_attr.grh.dgid, &path.grh.dgid, 16));
	CHECK(init.send_cq == a->cq && init.qp_context == a && init.cap.max_send_wr == DEPTH);
}

void closing_a_context_destroys_its_objects(void)
{
	PAIR(a, b);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET };
	uint32_t peer = b->qp->qp_num, rkey = b->mr->rkey;
	EQUAL(ibv_close_device(b->context), 0);

	/* Aim a QP that gives up quickly at what is gone. */
	EQUAL(ibv_modify_qp(a->qp, &attr, IBV_QP_STATE), 0);
	connect_to(a, peer);
	attr = (struct ibv_qp_attr){ .qp_state = IBV_QPS_SQD, .timeout = 8 };
	EQUAL(ibv_modify_qp(a->qp, &attr, IBV_QP_STATE), 0);
	EQUAL(ibv_modify_qp(a->qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT), 0);
	attr.qp_state = IBV_QPS_RTS;
	EQUAL(ibv_modify_qp(a->qp, &attr, IBV_QP_STATE), 0);
	a->memory[0] = 1;
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, b->memory, rkey), IBV_WC_RETRY_EXC_ERR);
	EQUAL(b->memory[0], 0);
}

void a_parent_domain_stands_for_its_protection_domain(void)
{
	struct node *a = open_node(), *b = node_with(IBV_QPT_RC);
	struct ibv_td *td = ibv_alloc_td(a->context, &(struct ibv_td_init_attr){});
	struct ibv_qp_init_attr_ex attributes = qp_attributes(a, IBV_QPT_RC);
	attributes.pd = ibv_alloc_parent_domain(a->context, &(struct ibv_parent_domain_init_attr){ .pd = a->pd, .td = td });
	CHECK(td && attributes.pd);
	create_qp(a, attributes);
	join(a, b);
	exchange(a, b);
	EQUAL(ibv_dealloc_td(td), EBUSY);
	EQUAL(ibv_dealloc_pd(attributes.pd), EBUSY);
	EQUAL(ibv_destroy_qp(a->qp), 0);
	EQUAL(ibv_dealloc_pd(attributes.pd), 0);
	EQUAL(ibv_dealloc_td(td), 0);
}

void an_xrc_domain_is_shared_by_its_file(void)
{
	struct node *node = open_node();
	struct ibv_xrcd_init_attr attr = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, open("xrcd", O_CREAT, 0600), 0 };
	REFUSED(ibv_open_xrcd(node->context, &attr), ENOENT);
	attr.oflags = O_CREAT | O_EXCL;
	struct ibv_xrcd *first = ibv_open_xrcd(node->context, &attr);
	REFUSED(ibv_open_xrcd(node->context, &attr), EEXIST);
	attr.oflags = 0;
	struct ibv_xrcd *second = ibv_open_xrcd(node->context, &attr);
	CHECK(first && second);

	create_qp(node, (struct ibv_qp_init_attr_ex){ .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = first });
	struct ibv_qp_open_attr wanted = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = node->qp->qp_num, .xrcd = second, .qp_type = IBV_QPT_XRC_RECV,
	};
	struct ibv_qp *opened = ibv_open_qp(node->context, &wanted);
	CHECK(opened && opened->qp_num == wanted.qp_num);
	EQUAL(ibv_close_xrcd(first), EBUSY);
	EQUAL(ibv_destroy_qp(node->qp), 0);
	EQUAL(ibv_destroy_qp(opened), 0);
	REFUSED(ibv_open_qp(node->context, &wanted), EINVAL);
	EQUAL(ibv_close_xrcd(first), 0);
}
