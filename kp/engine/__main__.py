"""The entry point of a worker process."""

from kp.engine.worker import serve
from kp.numa.group import Member

Member.main(serve)
