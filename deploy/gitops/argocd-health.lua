-- For argocd-cm, under the key resource.customizations.health.proxyshift.dev_ProxyRollout.
local status = obj.status
if status == nil or status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "The controller has not seen this spec yet." }
end

local health = { status = "Progressing", message = status.message }
if status.phase == "Paused" or status.phase == "AwaitingApproval" or status.phase == "OutsideWindow" then
  health.status = "Suspended"
end
for _, condition in ipairs(status.conditions or {}) do
  if condition.status == "True" and condition.type == "Ready" then
    health.status = "Healthy"
  elseif condition.status == "True" and condition.type == "Stalled" then
    health.status = "Degraded"
  end
end
return health
