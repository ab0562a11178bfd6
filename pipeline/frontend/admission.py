"""Who is let in: each key's quotas, and the bound on waiting requests, wherever they wait."""

from dataclasses import dataclass, field

from pipeline.config import Settings
from pipeline.errors import RequestError, too_many_requests
from pipeline.frontend.quota import Quota
from pipeline.frontend.stream import Stream

PROBE = "probe"  # the tenant of the server's own requests, which no limit applies to


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    requests: Quota
    tokens: Quota
    unstarted: int = 0  # choices
    untouched: dict["Ticket", None] = field(default_factory=dict)  # with no token yet; oldest first


@dataclass(slots=True, eq=False)
class Ticket:
    """A request that was let in, and its open choices: those with no token yet, and the others."""

    tenant: Tenant
    stream: Stream
    unstarted: int = 0
    started: int = 0


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.tickets: set[Ticket] = set()
        self._settings = settings
        self._tenants = {PROBE: Tenant(PROBE, Quota(None, "requests"), Quota(None, "tokens"))}
        self._started = self._unstarted = 0

    def waiting(self, seats: int) -> int:
        """`seats` is how many choices the engine can run. Negative if some are free."""
        return self._unstarted - max(0, seats - self._started)

    def enter(self, name: str, stream: Stream, seats: int) -> Ticket:
        """If the queue is full, the tenant with the most in it loses its newest request."""
        tenant = self._tenant(name)
        tenant.requests.check()
        tenant.tokens.check()
        while name != PROBE and self.waiting(seats) >= self._settings.max_queue:
            others = (each for key, each in self._tenants.items() if key != PROBE)
            most = max([tenant, *others], key=lambda each: each.unstarted)
            if most is tenant:
                raise self._full()
            if not most.untouched:  # what it has waiting are choices of requests that have begun
                break
            newest = next(reversed(most.untouched))
            newest.stream.fail(self._full())
            self.leave(newest)
            most.requests.left += 1
            most.tokens.left += newest.stream.prompt_tokens
        tenant.requests.left -= 1
        ticket = Ticket(tenant, stream)
        self.tickets.add(ticket)
        self._count(ticket, stream.choices, 0)
        if name != PROBE:
            tenant.untouched[ticket] = None
        return ticket

    def add_choices(self, ticket: Ticket, count: int) -> None:
        """For questions, whose number is known only once they are tokenized."""
        if count > 0:
            ticket.stream.add_choices(count)
            self._count(ticket, count, 0)

    def start_choice(self, ticket: Ticket) -> None:
        ticket.tenant.untouched.pop(ticket, None)
        if ticket.unstarted:
            self._count(ticket, -1, 1)

    def finish_choice(self, ticket: Ticket) -> None:
        if ticket.started:
            self._count(ticket, 0, -1)

    def leave(self, ticket: Ticket) -> None:
        self.tickets.discard(ticket)
        ticket.tenant.untouched.pop(ticket, None)
        self._count(ticket, -ticket.unstarted, -ticket.started)

    def _tenant(self, name: str) -> Tenant:
        if name not in self._tenants:
            self._tenants[name] = Tenant(
                name,
                Quota(self._settings.requests_per_minute, "requests"),
                Quota(self._settings.tokens_per_minute, "tokens"),
            )
        return self._tenants[name]

    def _count(self, ticket: Ticket, unstarted: int, started: int) -> None:
        ticket.unstarted += unstarted
        ticket.started += started
        ticket.tenant.unstarted += unstarted
        self._unstarted += unstarted
        self._started += started

    def _full(self) -> RequestError:
        message = f"The queue is full: the limit is {self._settings.max_queue} waiting requests."
        return too_many_requests(message, "queue_full", 1)
