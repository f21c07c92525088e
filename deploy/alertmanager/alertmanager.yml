# Sends an alert about a workload to its owner, and one about a node to the operators.
# Put in your own addresses. Any kind of receiver can take the place of a webhook.
route:
  receiver: operators
  group_by: [alertname, instance]
  routes:
    # Each message is about one namespace or one user, so it tells nobody of another's jobs.
    - matchers: ['namespace!=""', 'slurm_job=""']
      receiver: namespace-owner
      group_by: [alertname, namespace]
    - matchers: ['user!=""', 'user!="root"']
      receiver: user
      group_by: [alertname, user]

receivers:
  - name: operators
    webhook_configs:
      - url: http://127.0.0.1:5001/operators
  # The owner is in the message's `groupLabels`. For mail: to: '{{ .GroupLabels.user }}@example.com'
  - name: namespace-owner
    webhook_configs:
      - url: http://127.0.0.1:5001/namespace
  - name: user
    webhook_configs:
      - url: http://127.0.0.1:5001/user
