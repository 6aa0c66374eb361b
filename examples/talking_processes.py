"""Drives the traffic junction with each car's agent in a process of its own: ``python examples/talking_processes.py``.

The agents send each other their messages as UDP datagrams on loopback, and one that comes too late counts as lost.
The main process is the world. It gives each agent its own observation and takes its action, and sees no message.
An agent needs only NumPy, onnxruntime and the exported folder.
"""

import argparse
import multiprocessing
import socket
import time
from multiprocessing.connection import Connection

import numpy as np

from sb3_marl import runtime

#: How long an agent waits for the messages of one step, in seconds.
PATIENCE = 0.5
Address = tuple[str, int]


def listen(radio: socket.socket, senders: dict[Address, str], step: int) -> dict[str, np.ndarray]:
    """This step's messages, by sender. A datagram is the step's number and then the message, all as float32."""
    received: dict[str, np.ndarray] = {}
    deadline = time.monotonic() + PATIENCE
    while len(received) < len(senders) and (seconds := deadline - time.monotonic()) > 0:
        radio.settimeout(seconds)
        try:
            datagram, address = radio.recvfrom(4096)
        except TimeoutError:
            break
        if address in senders:
            numbers = np.frombuffer(datagram, np.float32)
            if numbers[0] == step:
                received[senders[address]] = numbers[1:]
    return received


def run_agent(agent: str, folder: str, world: Connection) -> None:
    team = runtime.load(folder)
    with socket.socket(type=socket.SOCK_DGRAM) as radio:
        radio.bind(("127.0.0.1", 0))
        world.send(radio.getsockname())
        teammates = {address: other for other, address in world.recv().items() if other != agent}
        for step, observation in enumerate(iter(world.recv, None)):
            message = team.speak(agent, observation)
            for address in teammates:
                radio.sendto(np.float32([step, *message]).tobytes(), address)
            action, _ = team.act(agent, observation, listen(radio, teammates, step), deterministic=True)
            world.send(action)


def main() -> None:
    # These need torch. Imported here, they stay out of the agents' processes.
    from sb3_marl import evaluate_agents, export_team, make_vec_env, zoo

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--folder", default="logs/junction_team", help="where the team is exported to")
    args = parser.parse_args()
    model = zoo.load("ippo", "traffic_junction")
    export_team(model, args.folder)

    context = multiprocessing.get_context("spawn")
    pipes = {}
    for agent in model.agents:
        pipes[agent], own_end = context.Pipe()
        context.Process(target=run_agent, args=(agent, args.folder, own_end), daemon=True).start()
        own_end.close()
    addresses = {agent: pipe.recv() for agent, pipe in pipes.items()}
    for pipe in pipes.values():
        pipe.send(addresses)

    def ask_the_agents(observations: dict) -> dict:
        for agent, observation in observations.items():
            pipes[agent].send(observation)
        return {agent: pipes[agent].recv() for agent in observations}

    env_kwargs = zoo.describe("ippo", "traffic_junction")["env_kwargs"]
    for name, team in (("In one process", model), (f"In {len(pipes)} processes", ask_the_agents)):
        env = make_vec_env("batched/traffic_junction", env_kwargs=env_kwargs)
        result = evaluate_agents(team, env, args.episodes, seed=0)
        print(f"{name}: a return of {result.mean:.3f}, and no collision in {result.success_rate:.0%} of the episodes")
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
