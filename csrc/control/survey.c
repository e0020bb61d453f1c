#include "control/survey.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/platform.h"
#include "base/spawn.h"
#include "control/lock.h"
#include "control/thread.h"

enum { LONG_QUEUE_BYTES = 1 << 20, LONG_CLIENT_QUEUE_BYTES = 1 << 26, ENTRY_BYTES = 1024 };

typedef struct {
    int32_t serial; /* of the origin's latest question */
    int parent;     /* the rank from which that came first */
    bool wants_lines;
} route;

struct pc_survey {
    pthread_t thread; /* the one that joined the job */
    char *roster;
    size_t roster_size;
    route routes[]; /* by origin */
};

static void (*locator)(void);
static pid_t locating; /* the process whose thread runs `locator`, so that a forked child does not count it; or 0 */

/* The answer that is being put together. pc_lock guards it. */
static struct {
    pc_survey_header header;
    char text[PC_FRAME_LIMIT - sizeof(pc_survey_header)];
    size_t size;
} answer;

static void tell_client(pc_socket *s, const void *payload, size_t size) {
    if (s->out.size > LONG_CLIENT_QUEUE_BYTES) return;
    pc_socket_queue_frame(s, &(pc_frame){PC_ANSWER, (uint32_t)size, 0}, payload);
    pc_socket_flush(s);
    if (s->out.size) pc_wakeup();
}

static void tell_peer(pc_endpoint *endpoint, int rank, enum pc_frame_type type, const void *payload, size_t size) {
    pc_socket *s = endpoint->peers[rank].sender;
    if (s && s->state == PC_OPEN && s->out.size < LONG_QUEUE_BYTES)
        pc_peer_send(endpoint, rank, type, 0, payload, size);
}

static void pass_back(pc_endpoint *endpoint, const pc_survey_header *header, size_t size) {
    if (header->origin != endpoint->job.rank)
        return tell_peer(endpoint, endpoint->survey->routes[header->origin].parent, PC_ANSWER, header, size);
    for (pc_socket *s = pc_sockets; s; s = s->next)
        if (s->endpoint == endpoint && pc_socket_is_client(s)) tell_client(s, header, size);
}

static void send_answer(pc_endpoint *endpoint, int origin) {
    while (answer.size % 8) answer.text[answer.size++] = ' ';
    answer.header = (pc_survey_header){origin, endpoint->job.rank};
    pass_back(endpoint, &answer.header, sizeof answer.header + answer.size);
}

/* The first answer. Times are whole microseconds, since a locale may change how a fraction is printed. */

static bool has_room(void) { return answer.size + 2 * ENTRY_BYTES < sizeof answer.text; }

__attribute__((format(printf, 1, 2))) static void print(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    answer.size += (size_t)vsnprintf(answer.text + answer.size, ENTRY_BYTES, format, arguments);
    va_end(arguments);
}

static int64_t microseconds(double seconds) { return (int64_t)(seconds * 1e6); }

static void print_sleeper(const pc_sleeper *s, int job_peer) {
    print("{\"thread\":%" PRIu64 ",\"name\":\"%s\",\"number\":%" PRIu64 ",\"peer\":%d,\"job_peer\":%d,",
          (uint64_t)(uintptr_t)s->thread, s->name, s->call, s->peer, job_peer);
    if (s->sending) print("\"sending\":true,");
    if (s->has_tag) print("\"tag\":%" PRIu64 ",", s->tag);
    if (!s->silent && s->report_after < 1e9) print("\"report_after\":%" PRId64 ",", microseconds(s->report_after));
    print("\"age\":%" PRId64 ",\"earlier\":%" PRId64 ",\"began\":%" PRId64 ",\"signature\":\"",
          microseconds(pc_now() - s->since), microseconds(s->earlier), microseconds(s->began));
    for (size_t i = 0; s->call && i < offsetof(pc_signature, bytes) + s->signature.size; i++)
        print("%02x", ((const uint8_t *)&s->signature)[i]);
    print("\"}");
}

static void print_monitor(pc_monitor *monitor, bool in_job) {
    print("{\"id\":%" PRIu64 ",\"rank\":%d,\"size\":%d,\"entered\":%" PRIu64 ",\"waits\":[", monitor->id, monitor->rank,
          monitor->size, pc_monitor_entered(monitor));
    for (const pc_sleeper *s = monitor->sleepers; s && has_room(); s = s->next) {
        if (s != monitor->sleepers) print(",");
        print_sleeper(s, in_job && s->peer >= 0 ? monitor->members[s->peer].job_rank : -1);
    }
    print("]}");
}

/* The other jobs that this thread has joined count too. They are torch's groups, or accelerated MPI communicators. */
static void describe(pc_endpoint *endpoint) {
    const char *separator = "";
    answer.size = 0;
    print("{\"thread\":%" PRIu64 ",\"monitors\":[", (uint64_t)(uintptr_t)endpoint->survey->thread);
    for (pc_endpoint *other = pc_endpoints; other; other = other->next) {
        if (!other->survey || !pthread_equal(other->survey->thread, endpoint->survey->thread)) continue;
        for (pc_monitor *monitor = other->monitors; monitor && has_room(); monitor = monitor->next, separator = ",") {
            print("%s", separator);
            print_monitor(monitor, other == endpoint);
        }
    }
    print("]}");
}

/* The second answer. */

static void *locate(void *unused) {
    pthread_mutex_lock(&pc_lock);
    void (*function)(void) = locator;
    if (!function) locating = 0;
    pthread_mutex_unlock(&pc_lock);
    if (function) function();
    return unused;
}

void pc_survey_set_locator(void (*function)(void)) {
    pthread_mutex_lock(&pc_lock);
    locator = function;
    while (!function && locating == getpid()) {
        pthread_mutex_unlock(&pc_lock);
        pc_nap(1e-3);
        pthread_mutex_lock(&pc_lock);
    }
    pthread_mutex_unlock(&pc_lock);
}

void pc_survey_send_lines(const char *text, size_t size) {
    pthread_mutex_lock(&pc_lock);
    memcpy(answer.text, text, answer.size = size <= sizeof answer.text ? size : 0);
    for (pc_endpoint *endpoint = pc_endpoints; endpoint; endpoint = endpoint->next)
        for (int origin = 0; endpoint->survey && origin < endpoint->job.size; origin++) {
            if (endpoint->survey->routes[origin].wants_lines && answer.size) send_answer(endpoint, origin);
            endpoint->survey->routes[origin].wants_lines = false;
        }
    locating = 0;
    pthread_mutex_unlock(&pc_lock);
}

/* Questions. */

static void receive_question(pc_endpoint *endpoint, int sender, pc_survey_header question) {
    route *back = &endpoint->survey->routes[question.origin];
    if (question.value <= back->serial) return;
    *back = (route){question.value, sender, true};
    for (int rank = 0; rank < endpoint->job.size; rank++)
        if (rank != sender) tell_peer(endpoint, rank, PC_ASK, &question, sizeof question);
    describe(endpoint);
    send_answer(endpoint, question.origin);
    pthread_t thread;
    if (!locator || locating == getpid() || pc_spawn(&thread, locate, NULL)) return;
    pthread_detach(thread);
    locating = getpid();
}

static void on_survey(pc_socket *s, const pc_frame *frame) {
    pc_endpoint *endpoint = s->endpoint;
    struct pc_survey *survey = endpoint->survey;
    int own = endpoint->job.rank;
    if (!frame) return tell_client(s, survey->roster, survey->roster_size);
    if (pc_socket_is_client(s))
        return receive_question(endpoint, own, (pc_survey_header){own, survey->routes[own].serial + 1});
    const pc_survey_header *header = (const pc_survey_header *)(frame + 1);
    if (frame->size < sizeof *header || header->origin < 0 || header->origin >= endpoint->job.size) return;
    if (frame->type == PC_ASK) receive_question(endpoint, s->rank, *header);
    else pass_back(endpoint, header, frame->size);
}

bool pc_survey_open(pc_endpoint *endpoint, const char *roster, size_t size) {
    struct pc_survey *survey = calloc(1, sizeof *survey + (size_t)endpoint->job.size * sizeof(route) + size);
    if (!survey) return false;
    survey->thread = pthread_self();
    survey->roster = memcpy(survey->routes + endpoint->job.size, roster, survey->roster_size = size);
    pthread_mutex_lock(&pc_lock);
    endpoint->survey = survey;
    endpoint->on_survey = on_survey;
    pthread_mutex_unlock(&pc_lock);
    return true;
}
