import pytest

from orlop.model.errors import Invalid
from orlop.model.spec import AppSpec, Deployment, HealthCheck, ServiceSpec, TaskSpec
from orlop.model.validation import check_deployment


@pytest.mark.parametrize(
    "field", ["interval_s", "timeout_s", "retries", "start_period_s", "start_interval_s"]
)
def test_a_health_check_with_a_negative_number_is_refused(field):
    task = TaskSpec(image="web", health=HealthCheck(**{field: -1}))
    with pytest.raises(Invalid, match=f"service web: health {field.removesuffix('_s')} is -1"):
        check_deployment(Deployment(AppSpec("shop", (ServiceSpec("web", task),))))
