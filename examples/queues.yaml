# Three teams on a cluster of about 64 CPUs and 256Gi of memory. docs/queues-file.md has every key.
#
#   slotyard config check examples/queues.yaml
#   slotyard config apply examples/queues.yaml
#   slotyard run --queue root.data -- echo hello

partitions:
  - name: default                        # TaskManagers and jobs live in this partition
    queues:
      - name: root
        # Everyone may submit anywhere. To keep teams apart, remove this and give each
        # team's queue a list of its own, such as "ann,bob ml": users, a space, groups.
        submitacl: "*"
        properties:
          application.sort.policy: fair  # inherited: jobs in one queue share it evenly
        queues:
          - name: ml
            resources:
              guaranteed: {vcore: 32, memory: 128Gi}   # no max: it may borrow all that is idle
            queues:                      # work runs in the leaves
              - name: training
                resources:
                  guaranteed: {vcore: 24, memory: 96Gi}
                properties:
                  application.sort.policy: fifo        # finish one run before the next
              - name: notebooks
                resources:
                  guaranteed: {vcore: 8, memory: 32Gi}
                limits:
                  - users: ["*"]         # each user, separately
                    maxresources: {vcore: 4, memory: 16Gi}

          - name: data
            maxapplications: 20          # further jobs wait
            resources:
              guaranteed: {vcore: 16, memory: 64Gi}
              max: {vcore: 48, memory: 192Gi}

          - name: web
            resources:
              guaranteed: {vcore: 8, memory: 32Gi}
              max: {vcore: 16, memory: 64Gi}
            properties:
              priority.offset: 100       # served before the other teams
              preemption.delay: 10s      # how long it waits before taking its guarantee back

          # Jobs that name no queue. With no guarantee, all that they hold is borrowed.
          - name: default
            resources:
              max: {vcore: 16, memory: 64Gi}
