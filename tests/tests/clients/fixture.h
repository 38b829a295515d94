/* What the C clients share. A client's argument names one of its functions, which is the test. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno), exit(1)))
#define EQUAL(found, wanted) equal(__FILE__, __LINE__, #found, (long long)(found), (long long)(wanted))
#define REFUSED(pointer, error) (CHECK(!(pointer)), EQUAL(errno, error))

enum { DEPTH = 16, SIZE = 16384, QKEY = 0x1234, GID = 1 };
enum { ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

/* A context of its own with one of everything. */
struct node {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *memory;
};

static inline void equal(const char *file, int line, const char *text, long long found, long long wanted)
{
	if (found != wanted) {
		fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, text, found, wanted);
		exit(1);
	}
}

static inline char *map(size_t size, int protection)
{
	char *memory = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(memory != MAP_FAILED);
	return memory;
}

static inline struct ibv_context *open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	CHECK(context);
	ibv_free_device_list(devices);
	return context;
}

static inline struct ibv_qp_init_attr_ex qp_attributes(struct node *node, enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr_ex){
		.send_cq = node->cq, .recv_cq = node->cq, .cap = { DEPTH, DEPTH, 2, 2, 64 }, .qp_type = type,
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = node->pd, .qp_context = node,
	};
}

static inline void create_qp(struct node *node, struct ibv_qp_init_attr_ex attributes)
{
	CHECK(node->qp = ibv_create_qp_ex(node->context, &attributes));
}

/* A node that has no QP yet. */
static inline struct node *open_node(void)
{
	/* Not on the heap, so that every leak that valgrind finds is the library's. */
	static struct node nodes[4096];
	static _Atomic int used;
	CHECK(used < 4096);
	struct node *node = &nodes[used++];
	node->context = open_device();
	node->memory = map(SIZE, PROT_READ | PROT_WRITE);
	CHECK(node->pd = ibv_alloc_pd(node->context));
	CHECK(node->mr = ibv_reg_mr(node->pd, node->memory, SIZE, ALL_ACCESS | IBV_ACCESS_MW_BIND));
	CHECK(node->channel = ibv_create_comp_channel(node->context));
	CHECK(node->cq = ibv_create_cq(node->context, 2 * DEPTH, node, node->channel, 0));
	return node;
}

static inline struct node *node_with(enum ibv_qp_type type)
{
	struct node *node = open_node();
	create_qp(node, qp_attributes(node, type));
	return node;
}

static inline void close_node(struct node *node)
{
	EQUAL(ibv_destroy_qp(node->qp), 0);
	EQUAL(ibv_destroy_cq(node->cq), 0);
	EQUAL(ibv_destroy_comp_channel(node->channel), 0);
	EQUAL(ibv_dereg_mr(node->mr), 0);
	EQUAL(ibv_dealloc_pd(node->pd), 0);
	EQUAL(ibv_close_device(node->context), 0);
	munmap(node->memory, SIZE);
}

static inline struct ibv_ah_attr this_host(struct node *node)
{
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = GID, .hop_limit = 64 } };
	EQUAL(ibv_query_gid(node->context, 1, GID, &path.grh.dgid), 0);
	return path;
}

static uint8_t retry_count = 7, ack_timeout = 17;

/* Takes an RC or UD queue pair to RTS. */
static inline void connect_to(struct node *node, uint32_t peer)
{
	static const int steps[2][3] = {
		{ IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		  IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC },
		{ IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN },
	};
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = ALL_ACCESS, .qkey = QKEY, .ah_attr = this_host(node),
		.path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
		.min_rnr_timer = 1, .timeout = ack_timeout, .retry_cnt = retry_count, .rnr_retry = 7,
	};
	for (int step = 0; step < 3; step++) {
		attr.qp_state = IBV_QPS_INIT + step;
		EQUAL(ibv_modify_qp(node->qp, &attr, IBV_QP_STATE | steps[node->qp->qp_type == IBV_QPT_UD][step]), 0);
	}
}

static inline void join(struct node *a, struct node *b)
{
	connect_to(a, b->qp->qp_num);
	connect_to(b, a->qp->qp_num);
}

#define PAIR(a, b) struct node *a = node_with(IBV_QPT_RC), *b = node_with(IBV_QPT_RC); join(a, b)

static inline struct ibv_sge span(struct node *node, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)node->memory, length, node->mr->lkey };
}

static inline int post(struct node *node, struct ibv_send_wr wr, uint32_t length)
{
	struct ibv_sge sge = span(node, length);
	struct ibv_send_wr *bad;
	wr.sg_list = &sge;
	wr.num_sge = 1;
	wr.send_flags |= IBV_SEND_SIGNALED;
	return ibv_post_send(node->qp, &wr, &bad);
}

static inline void post_send(struct node *node, int flags)
{
	EQUAL(post(node, (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .send_flags = flags }, 64), 0);
}

static inline void post_receive(struct node *node)
{
	struct ibv_sge sge = span(node, SIZE);
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	EQUAL(ibv_post_recv(node->qp, &wr, &bad), 0);
}

static inline struct ibv_wc completion(struct node *node)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(node->cq, 1, &wc)))
		;
	EQUAL(count, 1);
	return wc;
}

static inline struct ibv_wc success(struct node *node)
{
	struct ibv_wc wc = completion(node);
	EQUAL(wc.status, IBV_WC_SUCCESS);
	return wc;
}

/* The status of a one-sided operation on 64 bytes. */
static inline enum ibv_wc_status reach(struct node *node, enum ibv_wr_opcode opcode, const void *address, uint32_t rkey)
{
	EQUAL(post(node, (struct ibv_send_wr){ .opcode = opcode, .wr.rdma = { (uintptr_t)address, rkey } }, 64), 0);
	return completion(node).status;
}

/* Sends a message that differs from the last, and checks that it arrives. */
static inline void exchange(struct node *from, struct node *to)
{
	from->memory[63] = to->memory[63] + 1;
	post_receive(to);
	post_send(from, 0);
	success(from);
	EQUAL(success(to).byte_len, 64);
	CHECK(!memcmp(from->memory, to->memory, 64));
}

static inline int readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	void (*test)(void) = (void (*)(void))dlsym(RTLD_DEFAULT, argv[1]);
	CHECK(test);
	test();
}
