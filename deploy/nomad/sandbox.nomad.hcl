# Each dispatch runs its payload, a shell script, in a fresh sandbox from one snapshot. See docs/deployment.md.

variable "snapshot" {
  description = "The pushed snapshot, by its digest: registry.example.com/snapshots/app@sha256:..."
  type        = string
}

variable "name" {
  description = "The job's name. Each snapshot needs a job of its own"
  default     = "sandbox"
}

variable "cpus" {
  description = "The snapshot's vCPUs"
  default     = 1
}

variable "memory" {
  description = "The snapshot's memory in MiB"
  default     = 512
}

variable "mhz_per_cpu" {
  description = "What to reserve for each vCPU"
  default     = 1000
}

variable "overhead" {
  description = "The MiB to reserve besides the guest's memory"
  default     = 128
}

variable "timeout" {
  description = "How long a script may run"
  default     = "1h"
}

variable "user" {
  description = "Who owns the clients' stores and may open /dev/kvm. If empty, the user of Nomad's agent"
  default     = "cinderbox"
}

locals {
  # A reference is no valid name in a store.
  stored_as = "nomad-${substr(sha256(var.snapshot), 0, 32)}"
}

job "sandbox" {
  id   = var.name
  name = var.name
  type = "batch"

  # Not meta, in which Nomad would expand variables of the host.
  parameterized {
    payload = "required"
  }

  constraint {
    attribute = "${meta.cinderbox_home}"
    operator  = "is_set"
  }

  group "sandbox" {
    # A failed command is an answer, and may not be safe to repeat.
    restart {
      attempts = 0
      mode     = "fail"
    }

    reschedule {
      attempts  = 0
      unlimited = false
    }

    # A task of its own, so that the logs and the status of "run" are the command's alone.
    task "pull" {
      driver = "raw_exec"
      user   = var.user

      lifecycle {
        hook = "prestart"
      }

      restart {
        attempts = 2
        delay    = "5s"
        mode     = "fail"
      }

      env {
        CINDERBOX_HOME = "${meta.cinderbox_home}"
      }

      # With the lock, tasks that start together download the snapshot once.
      config {
        command = "flock"
        args = [
          "${meta.cinderbox_home}/${local.stored_as}.lock",
          "cinderbox", "snapshot", "pull", "--", var.snapshot, local.stored_as,
        ]
      }

      resources {
        cpu    = var.mhz_per_cpu
        memory = 256
      }
    }

    task "run" {
      driver = "raw_exec"
      user   = var.user

      # cinderbox passes the signal on. If it is killed itself, the guest ends with it.
      kill_signal  = "SIGTERM"
      kill_timeout = "20s"

      dispatch_payload {
        file = "script"
      }

      env {
        CINDERBOX_HOME = "${meta.cinderbox_home}"
      }

      # The host's shell only makes the payload one more argument, and then becomes cinderbox.
      # --cpus and --memory refuse a snapshot of another size than the one reserved below.
      config {
        command = "/bin/sh"
        args = [
          "-c", "script=$(cat \"$NOMAD_TASK_DIR/script\") || exit 125; exec \"$@\" \"$script\"", "sh",
          "cinderbox", "run", "--from", local.stored_as, "--cpus", "${var.cpus}", "--memory", "${var.memory}M",
          "--timeout", var.timeout, "--report", "${NOMAD_ALLOC_DIR}/report.json", "--", "/bin/sh", "-c", "--",
        ]
      }

      resources {
        cpu    = var.cpus * var.mhz_per_cpu
        memory = var.memory + var.overhead
      }
    }
  }
}
