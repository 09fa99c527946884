from jobmanager.config.loading import load
from jobmanager.core.objects import Submission
from jobmanager.core.placement import Applicant
from jobmanager.core.rmproxy import RMProxy
from jobmanager.core.states import ApplicationState
from tests.conformance.cases import as_yaml, yunikorn_cases


@yunikorn_cases("placement.json")
def test_placement(case):
    core = RMProxy(config=load(as_yaml(case["config"])).config)
    asked = case["application"]
    applicant = Applicant(asked["user"], tuple(asked["groups"]), asked["queue"], asked["tags"])

    application = core.add_application(core.home, Submission("app", applicant))

    rejected = application.state is ApplicationState.REJECTED
    found = {"rejected": True} if rejected else {"queue": application.queue.path}
    assert found == case["expect"], application.message
