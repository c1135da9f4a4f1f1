# Not under crds/, which Helm never upgrades.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
{{ include "proxyshift.metadata" (dict "name" "proxyrollouts.proxyshift.dev") }}
spec:
  group: proxyshift.dev
  scope: Cluster
  names: {kind: ProxyRollout, plural: proxyrollouts, singular: proxyrollout}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Mode, type: string, jsonPath: .spec.target.mode}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Stage, type: string, jsonPath: .status.stage}
        - {name: Done, type: string, jsonPath: .status.progress}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: Moves or restarts kube-proxy, stage by stage, each node behind a standby.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [target]
              x-kubernetes-validations:
                - rule: "!has(self.rollBack) || !self.rollBack || has(self.target.mode) && !(has(self.target.finalize) && self.target.finalize)"
                  message: rollBack undoes a move to a mode, and nothing else
              properties:
                target:
                  description: A mode, or else an image or a restart.
                  type: object
                  x-kubernetes-validations:
                    - rule: has(self.mode) != (has(self.image) || has(self.restart)) && (has(self.mode) || !has(self.finalize))
                      message: the target must be a mode, or else an image or a restart
                  properties:
                    mode: {type: string, enum: [iptables, ipvs, nftables], description: The mode to move to.}
                    finalize: {type: boolean, description: Give the nodes back to the stock DaemonSet.}
                    image: {type: string, minLength: 1, maxLength: 512, description: Restart each kube-proxy once its DaemonSet has this image.}
                    restart: {type: string, minLength: 1, maxLength: 128, description: Restart each kube-proxy once for each value.}
                stages:
                  description: In order. A node belongs to the first that selects it, and is left alone if none does. The default is one stage, of all nodes.
                  type: array
                  minItems: 1
                  maxItems: 50
                  default: [{name: all}]
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    x-kubernetes-validations:
                      - {rule: "!has(self.nodes) || !has(self.nodeSelector)", message: a stage has nodes or a nodeSelector}
                    properties:
                      name: {type: string, minLength: 1, maxLength: 63, description: For the status and for approvals.}
                      nodes: {type: array, maxItems: 500, items: {type: string}, description: Its nodes by name.}
                      nodeSelector:
                        description: Its nodes by their labels. With neither this nor nodes, the stage has every node that is left.
                        type: object
                        x-kubernetes-map-type: atomic
                        properties:
                          matchLabels: {type: object, additionalProperties: {type: string}}
                          matchExpressions:
                            type: array
                            items:
                              type: object
                              required: [key, operator]
                              properties:
                                key: {type: string}
                                operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                values: {type: array, items: {type: string}}
                      concurrency: {x-kubernetes-int-or-string: true, description: "How many move at once, such as 3 or 10%. The default is 1."}
                      soak: {type: string, maxLength: 40, description: "How long each node's agent watches it afterwards, such as 1h. One that soaks does not count as moving."}
                      approval: {type: boolean, description: Wait after this stage until it is approved.}
                approved: {type: array, maxItems: 50, items: {type: string}, description: The names of the approved stages.}
                paused: {type: boolean, description: Start no node.}
                rollBack: {type: boolean, description: Take each node in the target mode back to the mode that it came from.}
                retry: {type: string, maxLength: 128, description: "A new value forgets the failures, and tries those nodes again."}
                failureBudget: {type: integer, minimum: 0, maximum: 100, description: How many nodes may fail before the rollout stops. The default is 0.}
                windows:
                  description: If there are any, nodes start only within them.
                  type: array
                  maxItems: 20
                  items:
                    type: object
                    required: [startTime, endTime]
                    properties:
                      days: {type: array, items: {type: string, enum: [Mon, Tue, Wed, Thu, Fri, Sat, Sun]}, description: Mon to Sun. The default is every day.}
                      startTime: {type: string, pattern: "^([01][0-9]|2[0-3]):[0-5][0-9]$", description: "Such as 22:00."}
                      endTime: {type: string, pattern: "^([01][0-9]|2[0-3]):[0-5][0-9]$", description: Nodes that have started go on.}
                      timeZone: {type: string, description: Such as Europe/Berlin. The default is UTC.}
                gate:
                  description: Nodes start only while this query has samples, and none of them is 0. An error holds the rollout too.
                  type: object
                  required: [url, query]
                  properties:
                    url: {type: string, pattern: "^https?://\\S+$", description: "Prometheus's base URL. No credentials are sent, and the image has no CA certificates."}
                    query: {type: string, minLength: 1, maxLength: 4096, description: "Asked before each start. Write it as errors < bool 0.01."}
                waivers:
                  description: Findings that must not stop a move. Each is on a Node only during its turn.
                  type: array
                  maxItems: 48
                  items:
                    type: object
                    required: [id, reason, expires]
                    properties:
                      id: {type: string, pattern: "^[A-Za-z0-9-]+$", description: The finding's id.}
                      reason: {type: string, minLength: 1, description: For whoever reviews it.}
                      expires: {type: string, format: date-time, description: "When it stops counting, such as 2027-03-01T00:00:00Z."}
            status:
              type: object
              # Until the controller has seen it, an empty status would count as healthy.
              default: {observedGeneration: -1}
              x-kubernetes-preserve-unknown-fields: true
              properties:
                observedGeneration: {type: integer, format: int64}
