-- One replica's call: stores what it holds, judges its claims, and renews its lease.
-- KEYS: the hash of replicas, the hash of rate limits. ARGV: a Call as JSON (see ledger.rs).
local LEASE_MS, MINUTE_MS, RATES_LIFE_MS = 10000, 60000, 3600000

local call = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000

local others, rank, waiting_since = {}, 0, {}
local entries = redis.call('HGETALL', KEYS[1])
for i = 1, #entries, 2 do
  local replica, entry = entries[i], cjson.decode(entries[i + 1])
  if replica == call.replica then
    -- A call that timed out may arrive after its successor.
    if entry.number > call.number then return redis.error_reply('outdated') end
    waiting_since = entry.waiting_since
  elseif entry.expires <= now then
    redis.call('HDEL', KEYS[1], replica)
  else
    others[#others + 1] = entry
    if replica < call.replica then rank = rank + 1 end
  end
end

-- Each replica that has waited longer than this one is owed a place.
local function allowance(place)
  local left, since = place.cap, waiting_since[place.resource] or math.huge
  for _, other in ipairs(others) do
    left = left - (other.held[place.resource] or 0)
    if (other.waiting_since[place.resource] or math.huge) < since then left = left - 1 end
  end
  return math.max(left, 0)
end

local function store(rate, amount)
  redis.call('HSET', KEYS[2], rate.resource, cjson.encode({ amount, now, rate.per_minute }))
  redis.call('PEXPIRE', KEYS[2], RATES_LIFE_MS)
end

local function spent(rate)
  local stored = redis.call('HGET', KEYS[2], rate.resource)
  if not stored then return 0 end
  local amount, at, per_minute = unpack(cjson.decode(stored))
  -- A lowered limit turns nothing that was spent into debt.
  local is_lowered = rate.per_minute < per_minute
  if is_lowered then amount = math.min(amount, rate.per_minute) end
  amount = math.max(amount - math.max(now - at, 0) / MINUTE_MS * rate.per_minute, 0)
  if is_lowered then store(rate, amount) end
  return amount
end

local function spend(rate)
  store(rate, math.max(spent(rate) + rate.amount, 0))
end

local function judge(claim)
  for i, rate in ipairs(claim.rates) do
    local short = spent(rate) + rate.amount - rate.per_minute
    if short > 0 then return { i, math.ceil(short / rate.per_minute * MINUTE_MS) } end
  end
  for i, place in ipairs(claim.places) do
    local most = allowance(place)
    if (call.held[place.resource] or 0) >= most then return { #claim.rates + i, most } end
  end
  for _, rate in ipairs(claim.rates) do spend(rate) end
  for _, place in ipairs(claim.places) do
    call.held[place.resource] = (call.held[place.resource] or 0) + 1
    waiting_since[place.resource] = nil
  end
  return { 0, 0 }
end

local verdicts, allowances, still_waiting = {}, {}, {}
for _, rate in ipairs(call.surpluses) do spend(rate) end
for i, claim in ipairs(call.claims) do verdicts[i] = judge(claim) end
for i, place in ipairs(call.wants) do
  still_waiting[place.resource] = waiting_since[place.resource] or now
  allowances[i] = allowance(place)
end

if call.is_leaving then
  redis.call('HDEL', KEYS[1], call.replica)
else
  redis.call('HSET', KEYS[1], call.replica, cjson.encode({
    number = call.number,
    expires = now + LEASE_MS,
    held = call.held,
    waiting_since = still_waiting,
  }))
  redis.call('PEXPIRE', KEYS[1], LEASE_MS)
end
return { #others + 1, rank, verdicts, allowances }
