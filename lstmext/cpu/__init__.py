"""Released pickles of workspaces name `lstmext.cpu.engine`. The back end itself is `lstmext.backends.cpu`."""
