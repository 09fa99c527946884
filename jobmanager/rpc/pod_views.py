"""What clients see of a pod, which can be more than the shim has reported."""

from jobmanager.core.objects import ApplicationId
from jobmanager.core.rmproxy import RMProxy
from slotyard.manifests.model import Phase, RestartPolicy, Template
from slotyard.wire.v1 import shim_pb2 as pb


def state_of(pod: pb.PodStatus, template: Template, shim_connected: bool) -> str:
    ended = {run.container: run.outcome.succeeded for run in pod.containers if run.HasField("outcome")}
    if pod.phase != Phase.RUNNING or not ended:
        return pod.phase
    policy = template.restart_policy
    steps = {each.name for each in template.init_containers if not each.sidecar}
    main = {each.name for each in template.containers}
    failed = {name for name in steps | main if not ended.get(name, True)}
    if policy is RestartPolicy.ALWAYS:
        again, over = bool(failed or main & ended.keys()), False
    else:
        again = bool(failed) and policy is RestartPolicy.ON_FAILURE
        over = not again and bool(main <= ended.keys() or failed & steps)
    if over:
        # A shim that is connected is about to say so, once the end is in the journal.
        return pod.phase if shim_connected else Phase.FAILED if failed else Phase.SUCCEEDED
    return "Restarting" if again or ended.keys() - steps - main else pod.phase


def explain_waiting(manifest: pb.Manifest, rm: RMProxy) -> None:
    """Adds the cause to the message of each pod that waits for an allocation."""
    waiting = [pod for pod in manifest.pods if pod.phase == Phase.PENDING and not pod.node]
    application = rm.home.applications.by_id.get(ApplicationId(manifest.application))
    if waiting and application and (why := rm.why_waiting(application)):
        for pod in waiting:
            pod.message = "; ".join(filter(None, [pod.message, why.message]))
