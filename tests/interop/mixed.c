// Mixed operations on one RC QP, with every byte checked. scripts/interop runs it on urxe and on kernel rxe.
//
//   mixed GID_INDEX ACK_TIMEOUT MAX_RD_ATOMIC MAX_DEST_RD_ATOMIC COUNT SEED [RESPONDER_IPV4]
//
// With an address it is the requester, and without one the responder. Both draw the same COUNT requests from SEED.
// No two requests write to the same bytes, so each result is known whatever is lost or repeated on the way.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(...) (fprintf(stderr, "mixed: " __VA_ARGS__), fputc('\n', stderr), exit(1))
#define MUST(condition) ((condition) ? (void)0 : FAIL("%s: %s", #condition, strerror(errno)))

enum {
    TCP_PORT = 18515,
    IN_FLIGHT = 16,
    // The word that atomics change is at offset 0. This many guard bytes follow it, and each
    // request's area.
    GAP = 16,
    // pattern() never returns this, so a byte that did not arrive always shows.
    UNTOUCHED = 0,
    // PSNs start this far before they wrap.
    FIRST_PSN = (1 << 24) - 500,
};

struct request {
    enum ibv_wr_opcode opcode;
    uint32_t length;
    // Offsets in the requester's and in the responder's memory. The data is pattern() of the remote
    // offsets.
    size_t local, remote;
    // The word's value before and after an atomic.
    uint64_t before, after;
};

// What each side tells the other. Both have the same architecture, so it is sent as it is.
struct address {
    union ibv_gid gid;
    uint64_t memory;
    uint32_t qpn, rkey;
};

static struct request *requests;
static int count;
static uint64_t final_word;
static uint8_t *memory;
static size_t memory_size;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct address own, peer;
static int tcp;

// The finaliser of SplitMix64.
static uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static uint32_t draw(uint64_t *state, uint32_t least, uint32_t most)
{
    return least + mix(*state += 0x9e3779b97f4a7c15) % (most - least + 1);
}

static uint8_t pattern(size_t offset)
{
    return 1 + mix(offset) % 255;
}

static bool is_atomic(const struct request *request)
{
    return request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
}

static bool has_response(const struct request *request)
{
    return request->opcode == IBV_WR_RDMA_READ || is_atomic(request);
}

static bool takes_receive(const struct request *request)
{
    return request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static void plan(uint64_t seed)
{
    const struct request *last_write = NULL;
    MUST(requests = calloc(count, sizeof *requests));
    memory_size = sizeof final_word + GAP;
    for (struct request *request = requests; request < requests + count; request++) {
        uint32_t kind = draw(&seed, 0, 99);
        // Half of the messages fit in one packet.
        request->length = draw(&seed, 1, draw(&seed, 0, 1) ? 256 : 5000);
        request->local = request->remote = memory_size;
        if (kind < 20) {
            request->opcode = IBV_WR_SEND;
        } else if (kind < 45) {
            request->opcode = kind < 25 ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
            last_write = request;
        } else if (kind < 85) {
            request->opcode = IBV_WR_RDMA_READ;
            if (kind < 49)
                request->length = draw(&seed, 16 << 10, 160 << 10);
            else if (kind < 60 && last_write)
                request->remote = last_write->remote, request->length = last_write->length;
        } else {
            request->opcode = kind < 93 ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
            request->length = sizeof final_word;
            request->remote = 0;
            request->before = final_word;
            request->after = final_word += draw(&seed, 1, 1 << 30);
        }
        memory_size += (request->length + GAP + 7) / 8 * 8;
    }
}

static void fill(size_t at, const struct request *request)
{
    for (uint32_t i = 0; i < request->length; i++)
        memory[at + i] = pattern(request->remote + i);
}

// Fills what the requester sends, or at the responder what is read without having been written.
static void fill_sources(bool is_requester)
{
    MUST(memory = calloc(memory_size, 1));
    for (const struct request *request = requests; request < requests + count; request++) {
        bool is_fresh_read = request->opcode == IBV_WR_RDMA_READ && request->remote == request->local;
        if (is_requester ? !has_response(request) : is_fresh_read)
            fill(request->local, request);
        else if (is_requester && is_atomic(request))
            memset(memory + request->local, 0xff, request->length);
    }
}

static void check_data(size_t at, const struct request *request)
{
    for (uint32_t i = 0; i < request->length + GAP; i++) {
        uint8_t expected = i < request->length ? pattern(request->remote + i) : UNTOUCHED;
        if (memory[at + i] != expected)
            FAIL("request %td, with opcode %d and %u bytes, succeeded, but byte %u is %d and not %d",
                 request - requests, request->opcode, request->length, i, memory[at + i], expected);
    }
}

static void check_word(size_t at, uint64_t expected, const char *what)
{
    uint64_t word;
    memcpy(&word, memory + at, sizeof word);
    if (word != expected)
        FAIL("%s %" PRIu64 " and not %" PRIu64, what, word, expected);
}

static void tell(const void *bytes, ssize_t length)
{
    MUST(send(tcp, bytes, length, MSG_NOSIGNAL) == length);
}

static void hear(void *bytes, ssize_t length)
{
    if (recv(tcp, bytes, length, MSG_WAITALL) != length)
        FAIL("the other side has failed");
}

static void meet(const char *responder)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(TCP_PORT)};
    MUST((tcp = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
    if (responder) {
        MUST(inet_pton(AF_INET, responder, &address.sin_addr) == 1);
        MUST(connect(tcp, (struct sockaddr *)&address, sizeof address) == 0);
    } else {
        MUST(setsockopt(tcp, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
        MUST(bind(tcp, (struct sockaddr *)&address, sizeof address) == 0 && listen(tcp, 1) == 0);
        MUST((tcp = accept(tcp, NULL, NULL)) >= 0);
    }
}

static void connect_qp(int gid_index, int ack_timeout, int max_rd_atomic, int max_dest_rd_atomic)
{
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_port_attr port;
    struct ibv_pd *pd;
    MUST(devices && *devices && (context = ibv_open_device(*devices)));
    MUST(ibv_query_port(context, 1, &port) == 0 && ibv_query_gid(context, 1, gid_index, &own.gid) == 0);
    MUST((pd = ibv_alloc_pd(context)) && (mr = ibv_reg_mr(pd, memory, memory_size, access)));
    MUST((channel = ibv_create_comp_channel(context)) && (cq = ibv_create_cq(context, count, NULL, channel, 0)));
    struct ibv_qp_cap cap = {.max_send_wr = IN_FLIGHT, .max_recv_wr = count, .max_send_sge = 1, .max_recv_sge = 1};
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    MUST(qp = ibv_create_qp(pd, &init));

    own.memory = (uintptr_t)memory, own.qpn = qp->qp_num, own.rkey = mr->rkey;
    tell(&own, sizeof own);
    hear(&peer, sizeof peer);
    struct ibv_qp_attr attr = {
        .port_num = 1, .qp_access_flags = access, .path_mtu = port.active_mtu, .dest_qp_num = peer.qpn,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.dgid = peer.gid, .sgid_index = gid_index, .hop_limit = 64}},
        .rq_psn = FIRST_PSN, .max_dest_rd_atomic = max_dest_rd_atomic, .min_rnr_timer = 12,
        .sq_psn = FIRST_PSN, .max_rd_atomic = max_rd_atomic, .timeout = ack_timeout, .retry_cnt = 7, .rnr_retry = 7,
    };
    const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                        IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST((errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state])) == 0);
}

// Sleeps until the next completion, which must be the success of that request.
static struct ibv_wc complete(int index)
{
    struct ibv_wc wc;
    for (bool is_armed = false;; is_armed = !is_armed) {
        int polled = ibv_poll_cq(cq, 1, &wc);
        MUST(polled >= 0);
        if (polled)
            break;
        if (!is_armed) {
            MUST(ibv_req_notify_cq(cq, 0) == 0);
            continue;
        }
        struct pollfd waits[] = {{.fd = channel->fd, .events = POLLIN}, {.fd = tcp, .events = POLLRDHUP}};
        void *unused;
        MUST(poll(waits, 2, -1) > 0);
        if (!waits[0].revents)
            FAIL("the other side has failed");
        MUST(ibv_get_cq_event(channel, &cq, &unused) == 0);
        ibv_ack_cq_events(cq, 1);
    }
    if (wc.status != IBV_WC_SUCCESS || wc.wr_id != (uint64_t)index)
        FAIL("request %d, with opcode %d and %u bytes, was due, and request %" PRIu64 " completed with: %s", index,
             requests[index].opcode, requests[index].length, wc.wr_id, ibv_wc_status_str(wc.status));
    return wc;
}

static void post(int index)
{
    const struct request *request = &requests[index];
    struct ibv_sge sge = {own.memory + request->local, request->length, mr->lkey};
    struct ibv_send_wr *bad, wr = {.wr_id = index, .sg_list = &sge, .num_sge = 1, .opcode = request->opcode};
    wr.imm_data = htonl(index);
    if (is_atomic(request)) {
        bool adds = request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        wr.wr.atomic.remote_addr = peer.memory, wr.wr.atomic.rkey = peer.rkey;
        wr.wr.atomic.compare_add = adds ? request->after - request->before : request->before;
        wr.wr.atomic.swap = request->after;
    } else {
        wr.wr.rdma.remote_addr = peer.memory + request->remote, wr.wr.rdma.rkey = peer.rkey;
    }
    MUST((errno = ibv_post_send(qp, &wr, &bad)) == 0);
}

// Keeps at most `most_responses` READs and atomics posted.
static void request_all(int most_responses)
{
    char signal = 0;
    hear(&signal, 1);
    for (int posted = 0, done = 0, responses = 0; done < count; done++) {
        for (; posted < count && posted - done < IN_FLIGHT; posted++) {
            if (responses + has_response(&requests[posted]) > most_responses)
                break;
            responses += has_response(&requests[posted]);
            post(posted);
        }
        const struct request *request = &requests[done];
        complete(done);
        responses -= has_response(request);
        if (is_atomic(request))
            check_word(request->local, request->before, "an atomic succeeded, but returned");
        else
            check_data(request->local, request);
    }
    tell(&signal, 1);
    hear(&signal, 1);
}

static void respond(void)
{
    char signal = 0;
    int checked = 0;
    for (int index = 0; index < count; index++) {
        bool is_send = requests[index].opcode == IBV_WR_SEND;
        struct ibv_sge sge = {own.memory + requests[index].remote, requests[index].length, mr->lkey};
        struct ibv_recv_wr *bad, wr = {.wr_id = index, .sg_list = &sge, .num_sge = is_send};
        MUST(!takes_receive(&requests[index]) || (errno = ibv_post_recv(qp, &wr, &bad)) == 0);
    }
    tell(&signal, 1);
    for (int index = 0; index < count; index++) {
        const struct request *request = &requests[index];
        if (!takes_receive(request))
            continue;
        struct ibv_wc wc = complete(index);
        if (wc.byte_len != request->length || (request->opcode != IBV_WR_SEND && wc.imm_data != htonl(index)))
            FAIL("request %d arrived with %u bytes of %u, or a wrong immediate", index, wc.byte_len, request->length);
        // A receive completes only once every earlier WRITE is in place.
        for (; checked <= index; checked++)
            if (!is_atomic(&requests[checked]))
                check_data(requests[checked].remote, &requests[checked]);
    }
    hear(&signal, 1);
    for (const struct request *request = requests; request < requests + count; request++)
        if (!is_atomic(request))
            check_data(request->remote, request);
    check_word(0, final_word, "after all atomics, the word is");
    tell(&signal, 1);
}

int main(int argc, char **argv)
{
    if (argc < 7 || argc > 8 || (count = atoi(argv[5])) <= 0)
        FAIL("usage: mixed GID_INDEX ACK_TIMEOUT MAX_RD_ATOMIC MAX_DEST_RD_ATOMIC COUNT SEED [RESPONDER_IPV4]");
    int max_rd_atomic = atoi(argv[3]), max_dest_rd_atomic = atoi(argv[4]);
    const char *responder = argv[7];

    meet(responder);
    plan(strtoull(argv[6], NULL, 10));
    fill_sources(responder);
    connect_qp(atoi(argv[1]), atoi(argv[2]), max_rd_atomic, max_dest_rd_atomic);
    // The device keeps to max_rd_atomic. Where the responder takes fewer, the program must hold back.
    if (responder)
        request_all(max_rd_atomic > max_dest_rd_atomic ? max_dest_rd_atomic : IN_FLIGHT);
    else
        respond();
    return 0;
}
