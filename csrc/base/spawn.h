/* Starts native threads. */
#pragma once
#include <pthread.h>

/* As pthread_create, with all signals blocked in the new thread so that Python's threads get them. */
int pc_spawn(pthread_t *id, void *(*body)(void *), void *argument);
