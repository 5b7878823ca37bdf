"""The Compose file's producer: sends about 2,000 simulated comparisons per second until stopped."""

import os
import time

from streamrank.cli.demo.simulation import Simulation
from streamrank.kafka.client import Connection, send_values


def stream_events():
    simulation = Simulation()
    while True:
        yield from simulation.generate_events(200)
        time.sleep(0.1)


connection = Connection(os.environ["STREAMRANK_BOOTSTRAP_SERVERS"])
send_values(connection, os.environ["STREAMRANK_TOPIC"], stream_events())
