"""The events of the v1 scheduler API, ready to be written as JSON."""

from base64 import b64encode
from typing import Any

from orlop.control.frameworks.offers import Offer
from orlop.control.frameworks.resources import UNIT
from orlop.control.state import State
from orlop.model.records import Framework, FrameworkTask, Update

Event = dict[str, Any]

HEARTBEAT: Event = {"type": "HEARTBEAT"}


def event(kind: str, **fields: Any) -> Event:
    return {"type": kind, kind.lower(): fields}


def error(message: str) -> Event:
    return event("ERROR", message=message)


def rescind(offer: Offer) -> Event:
    return event("RESCIND", offer_id={"value": offer.id})


def offers(state: State, framework: Framework, made: list[Offer]) -> Event:
    return event("OFFERS", offers=[_offer(state, framework, offer) for offer in made])


def _offer(state: State, framework: Framework, offer: Offer) -> Event:
    node = state.nodes[offer.node]
    allocation = {"allocation_info": {"role": offer.role}}
    # Frameworks from before reservation refinement read `role`, and copy it into their tasks.
    common = allocation if "RESERVATION_REFINEMENT" in framework.capabilities else {"role": "*", **allocation}
    resources = [
        {"name": name, "type": "SCALAR", "scalar": {"value": amount / UNIT}, **common}
        for name, amount in offer.resources.scalars.items()
    ]
    if ranges := [{"begin": first, "end": last} for first, last in offer.resources.port_ranges]:
        resources.append({"name": "ports", "type": "RANGES", "ranges": {"range": ranges}, **common})
    attributes = node.all_labels | {"orlop.drivers": ",".join(node.facts.drivers)}
    return {
        "id": {"value": offer.id},
        "framework_id": {"value": framework.id},
        "agent_id": {"value": node.id},
        "hostname": node.facts.address or node.facts.hostname or node.id,  # Where its tasks' ports answer.
        "resources": resources,
        "attributes": [{"name": k, "type": "TEXT", "text": {"value": v}} for k, v in attributes.items()],
        **allocation,
    }


def update(name: str, node: str, news: Update, address: str = "") -> Event:
    optional = {
        "agent_id": node and {"value": node},
        "executor_id": news.source == "SOURCE_EXECUTOR" and {"value": name},
        "uuid": b64encode(news.uuid).decode(),
        "reason": news.reason,
        "message": news.message,
        "container_status": address and {"network_infos": [{"ip_addresses": [{"ip_address": address}]}]},
    }
    status = {"task_id": {"value": name}, "state": news.state, "source": news.source, "timestamp": news.time}
    status |= {key: value for key, value in optional.items() if value}
    return event("UPDATE", status=status if news.healthy is None else status | {"healthy": news.healthy})


def task_update(state: State, record: FrameworkTask, news: Update) -> Event:
    task, node = next(iter(state.tasks_of[record.service]), None), state.nodes.get(record.node)
    address = (task.status.ip or node.facts.address) if task and node and news.state == "TASK_RUNNING" else ""
    return update(record.name, record.node, news, address)


def operation_status(operation_id: str, state: str, message: str) -> Event:
    status = {"operation_id": {"value": operation_id}, "state": state, "message": message}
    return event("UPDATE_OPERATION_STATUS", status=status)
