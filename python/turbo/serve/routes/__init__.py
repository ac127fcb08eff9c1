"""Each API, as a translation onto `Call` and back. A module holds one `router`."""
