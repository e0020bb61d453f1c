/* A queue of bytes that grows as needed. */
#pragma once
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char *data;
    size_t size, capacity;
} pc_bytes;

/* Returns false if memory runs out. */
static inline bool pc_bytes_append(pc_bytes *bytes, const void *data, size_t size) {
    if (bytes->size + size > bytes->capacity) {
        size_t capacity = 2 * (bytes->size + size);
        char *grown = realloc(bytes->data, capacity);
        if (!grown) return false;
        bytes->data = grown;
        bytes->capacity = capacity;
    }
    if (size) memcpy(bytes->data + bytes->size, data, size);
    bytes->size += size;
    return true;
}

static inline void pc_bytes_consume(pc_bytes *bytes, size_t size) {
    memmove(bytes->data, bytes->data + size, bytes->size -= size);
}
