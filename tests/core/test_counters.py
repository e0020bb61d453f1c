"""The totals of comm.stats(), while several threads use one communicator."""

import threading

import numpy as np

import pycollective as pc

CALLS = 300


def test_messages_beside_submitted_calls_are_all_counted():
    def job(comm):
        x, peer = np.ones(1000), 1 - comm.rank

        def exchange_messages():
            for i in range(CALLS):
                comm.send(i, peer)
                comm.recv(peer)

        def reduce_in_background():
            for future in [comm.submit(comm.allreduce, x) for _ in range(CALLS)]:
                future.result()
                comm.stats()  # while the worker is counting the next

        def both_at_once():
            thread = threading.Thread(target=exchange_messages)
            thread.start()
            reduce_in_background()
            thread.join()

        def bytes_moved(*tasks):
            before = np.array(comm.stats()[1:3])
            for task in tasks:
                task()
            return list(comm.stats()[1:3] - before)

        return bytes_moved(exchange_messages, reduce_in_background), bytes_moved(both_at_once)

    for in_turn, at_once in pc.run(job, 2):
        assert in_turn == at_once and min(at_once) > CALLS * 8000
