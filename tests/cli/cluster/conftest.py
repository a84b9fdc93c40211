from tests.operator.training import accounts, operator, other_team, pods, project, team  # noqa: F401 (fixtures)
