import asyncio
from types import SimpleNamespace

from draftwire.v1.common_pb2 import WorkerLoad
from draftwire.v1.target_pb2 import TargetServiceInfoResponse
from draftwire_gateway.core.scheduler import Scheduler
from draftwire_gateway.errors import NoTarget
from draftwire_gateway.fleet.prefixes import Prefixes
from draftwire_gateway.fleet.router import Router
from tests.support.sequences import sequence


class Session:
    """One that queues what it is given, and runs nothing."""

    def __init__(self, name, places=8, context=4096, free_kv=4096, foreign=0):
        info = TargetServiceInfoResponse(max_model_len=context, status={"worker_id": name})
        self.target = SimpleNamespace(info=info, load=WorkerLoad(free_kv_tokens=free_kv))
        self.scheduler, self.prefixes = Scheduler(places, 256), Prefixes(4096)
        self.engine = SimpleNamespace(add=self.scheduler.waiting.append)
        self.takes_work, self._foreign = True, foreign

    def takes(self, version):
        return self.takes_work

    @property
    def num_sequences(self):
        return len(self.scheduler) + self._foreign


def route(sessions, sequences):
    router = Router()
    router.sessions += sessions
    for each in sequences:
        router.add(each)
    return router


def counts(router):
    return [len(each.scheduler) for each in router.sessions]


def test_sequences_go_to_the_least_loaded_target_counting_other_gateways():
    router = route([Session("a", foreign=3), Session("b")], [sequence([n]) for n in range(7)])
    assert counts(router) == [2, 5]


def test_a_shared_prefix_stays_together_until_its_target_is_much_busier():
    sequences = [sequence([7] * 128 + [n]) for n in range(4)]
    assert sorted(counts(route([Session("a"), Session("b")], sequences[:3]))) == [0, 3]
    assert [each.expected_hit for each in sequences[:3]] == [0, 128, 128]
    assert sorted(counts(route([Session("a"), Session("b")], sequences))) == [1, 3]


def test_gateways_agree_on_a_prefixs_target_whatever_order_they_list_them_in():
    def chosen(names, token):
        router = route([Session(name) for name in names], [sequence([token] * 40)])
        return names[counts(router).index(1)]

    homes = [chosen("abc", token) for token in range(20)]
    assert homes == [chosen("cab", token) for token in range(20)]
    assert set(homes) == set("abc")


def test_a_target_that_is_short_of_context_or_kv_comes_last():
    for lacking in ({"context": 150}, {"free_kv": 50}):
        router = route([Session("a", **lacking), Session("b", foreign=5)], [sequence(100)])
        assert counts(router) == [0, 1]


def test_the_queue_goes_by_priority_and_arrival_and_a_new_target_shortens_it():
    moved, first, second, third = (sequence([n]) for n in range(4))
    urgent = sequence([9], priority=-1)
    router = route([Session("a", places=1)], [first, second, third, urgent, moved])
    router.abort(second)
    router.sessions.append(Session("b"))
    router.dispatch()
    assert [list(each.scheduler.waiting) for each in router.sessions] == [
        [first],
        [urgent, moved, third],
    ]


def test_sequences_wait_for_a_target_until_there_is_an_outage():
    async def errors():
        heard = asyncio.Queue()
        draining = Session("a")
        draining.takes_work = False
        router = route([draining], [sequence(1, listener=heard.put_nowait)])
        assert (router.waiting, counts(router)) == (1, [0])
        router.set_outage("it is down")
        return await heard.get(), router.waiting

    error, waiting = asyncio.run(errors())
    assert (type(error), str(error), waiting) == (NoTarget, "it is down", 0)
