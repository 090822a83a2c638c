"""Several hosts: an MPI rank on each, and a front end outside the job that steers and watches them."""
