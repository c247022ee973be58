import pytest
from support.fake_record import report_of
from support.frameworks import needs

SCRIPT = """
    import os, tempfile, time, ray, torch
    from ray import train
    from ray.train.torch import TorchTrainer
    from otel_train.instrumentation.ray_train import RayTrainInstrumentor

    def loop():
        model, rank = torch.nn.Linear(2, 1), train.get_context().get_world_rank()
        optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1), train.get_checkpoint() is None
        for _ in range(3):
            model(torch.ones(4, 2)).sum().backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), f"{folder}/model.pt")
            train.report({"val": {"accuracy": 0.5 + rank}, "note": "text"}, train.Checkpoint.from_directory(folder))
        if first:
            train.get_all_reported_checkpoints()  # waits until Ray has it
            1 / 0 if rank else time.sleep(600)

    RayTrainInstrumentor().instrument()
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    restarting = train.RunConfig("job", os.path.abspath("store"), failure_config=train.FailureConfig(max_failures=1))
    TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2), run_config=restarting).fit()
"""


@pytest.mark.long
def test_workers_report_under_the_drivers_trace_and_a_restart_is_a_new_run(start_script, receiver, tmp_path, only_ray):
    running = start_script(SCRIPT, instrumented=False, **only_ray, **receiver.variables)
    stderr = running.communicate(timeout=400)[1]
    assert running.returncode == 0, stderr
    seen = receiver.telemetry
    launch, runs = seen.span("training.launch"), sorted(seen.spans("training.run"), key=lambda run: run.end)
    assert {(run.trace, run.parent, run["training.run.name"]) for run in runs} == {(launch.trace, launch.id, "job")}
    ids = [run["training.run.id"] for run in runs]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    names = ("rank", "local_rank", "world_size", "steps", "run.state")
    facts = [[run[f"training.{name}"] for name in names] for run in runs]
    assert sorted(facts[:2]) == [[0, 0, 2, 3, "interrupted"], [1, 1, 2, 3, "failed"]]
    assert sorted(facts[2:]) == [[0, 0, 2, 3, "completed"], [1, 1, 2, 3, "completed"]]
    last = seen.where("training.run.id", ids[3]).where("training.rank", 1)
    assert last.scalars == {"val/accuracy": 1.5}
    assert (tmp_path / last.span("training.checkpoint")["training.checkpoint.path"] / "model.pt").exists()


def test_the_training_function_still_runs_in_a_worker_that_lacks_this_package(run_script):
    needs("ray")
    script = """
        import sys
        from ray import cloudpickle
        from otel_train._internal.adapters.ray_train.driver import _reporting
        sent = cloudpickle.dumps(_reporting(lambda: 7, {}))
        sys.modules.update({name: None for name in sys.modules if name.startswith("otel_train")})
        print(cloudpickle.loads(sent)())
    """
    assert run_script(script, instrumented=False).said == 7


ACTORS = """
    import os, sys, ray, torch
    from torch import distributed

    class Learner:
        def __init__(self, rank, size, folder):
            distributed.init_process_group("gloo", f"file://{folder}/{type(self).__name__}", None, size, rank)
            self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
            self.optimizer = torch.optim.SGD(self.model.parameters())

        def step(self):
            self.model(torch.ones(4, 2)).sum().backward()
            self.optimizer.step()

    class Policy(Learner): pass
    class Critic(Learner): pass
    class Reward(Learner): pass

    def main():
        places = (Policy, 0, 2), (Policy, 1, 2), (Critic, 0, 1), (Reward, 0, 1)
        actors = [ray.remote(num_cpus=0)(kind).remote(*place, os.getcwd()) for kind, *place in places]
        for _ in range(3):
            ray.get([actor.step.remote() for actor in actors])
        ray.kill(actors[3])
        return actors[:2]  # the critic goes out of scope

    ray.init(address="local", num_cpus=1, include_dashboard=False)
    sys.modules["otel_train._internal.adapters.ray_train.actors"]._WAIT_SECONDS = 8  # the machine may be busy
    kept = main()
"""


def test_plain_actors_are_one_job_with_a_completed_run_for_each_role(start_script, receiver, tmp_path, only_ray):
    running = start_script(ACTORS, fresh=True, **only_ray, **receiver.variables)
    stderr = running.communicate(timeout=400)[1]
    assert running.returncode == 0, stderr
    roles, names = ("Policy", "Critic", "Reward"), ("role", "ranks", "steps", "samples", "state")
    reports = [report_of(role, "--dir", tmp_path) for role in roles]
    wanted = [[role, ranks, 3, 12 * ranks, "completed"] for role, ranks in zip(roles, (2, 1, 1), strict=True)]
    assert [[each[name] for name in names] for each in reports] == wanted
    assert {each["job_id"] for each in reports} == {reports[0]["job_id"]} - {None}
