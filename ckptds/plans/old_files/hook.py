"""The hook through which every run gets this plan, which is loaded only if it has adapted."""

from ckptds.kernel.hooks import Hook
from ckptds.kernel.stage import Stage


class OldFiles(Hook):
    def plan(self, pipeline: Stage) -> Stage:
        if not pipeline.facts.last_switch:
            return pipeline
        from ckptds.plans.old_files.planning import with_old_files

        return with_old_files(pipeline)
