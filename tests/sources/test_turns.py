"""Turns at computing, among many threads."""

import random
import threading
import time

from condormeter.sources.pool.workers import Turns
from dev.servers import wait_until


def start(work, *arguments):
    """A thread that is never woken must fail the test, and not hang it."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def test_every_thread_gets_its_turns_and_no_more_than_three_at_once():
    turns, holders, counts = Turns(3), set(), []
    were_three = threading.Event()

    def work(seed):
        chance = random.Random(seed)
        for _ in range(50):
            turns.take(is_urgent=chance.random() < 0.3)
            holders.add(seed)
            counts.append(len(holders))
            if len(holders) == 3:
                were_three.set()
            were_three.wait(60)
            time.sleep(0)  # Let another thread run.
            holders.remove(seed)
            turns.give_back()

    for thread in [start(work, seed) for seed in range(20)]:
        thread.join(120)
    assert (len(counts), max(counts)) == (20 * 50, 3)


def test_an_urgent_query_goes_before_those_that_have_waited_longer():
    turns, order = Turns(1), []

    def work(is_urgent):
        turns.take(is_urgent=is_urgent)
        order.append(is_urgent)
        turns.give_back()

    turns.take(is_urgent=False)
    threads = [start(work, is_urgent) for is_urgent in (False, False, True)]
    wait_until(lambda: turns.is_urgently_wanted, "the urgent query")
    turns.give_back()
    for thread in threads:
        thread.join(10)
    assert order == [True, False, False]
