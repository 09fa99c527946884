"""The shim: speaks si.v1 to the core on behalf of a back end that runs pods."""
