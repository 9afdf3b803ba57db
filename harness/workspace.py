from ucm._cli.workspace import Workspace as Workspace
from ucm._cli.workspace import temporary_workspace as temporary_workspace
