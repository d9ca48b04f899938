-- Stores the rows that outrank the stored ones, and returns those that have changed since a cursor.
-- KEYS: a hash of the rows, and a sorted set of their names by the number of their last change.
-- ARGV: the cursor's epoch and number, a fresh epoch, the most rows to return, and then each row's
-- name, rank and value. An empty value deletes the row.
local rows, changes = KEYS[1], KEYS[2]
local LIFE_S = 7 * 86400

-- Besides the rows the hash has two fields. Anything else means that a key is new or was evicted,
-- and a new epoch has every replica send all of its rows again.
if redis.call('HLEN', rows) ~= redis.call('ZCARD', changes) + 2 then
  redis.call('DEL', rows, changes)
  redis.call('HSET', rows, 'epoch', ARGV[3], 'number', 0)
end

for i = 5, #ARGV, 3 do
  local name, rank, value = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local stored = redis.call('HGET', rows, name)
  if value == '' then
    redis.call('HDEL', rows, name)
    redis.call('ZREM', changes, name)
  elseif not stored or rank > string.sub(stored, 1, #rank) then
    redis.call('HSET', rows, name, rank .. ' ' .. value)
    redis.call('ZADD', changes, redis.call('HINCRBY', rows, 'number', 1), name)
  end
end

for _, key in ipairs(KEYS) do
  if redis.call('TTL', key) < LIFE_S / 2 then redis.call('EXPIRE', key, LIFE_S) end
end

local epoch = redis.call('HGET', rows, 'epoch')
local number, values = epoch == ARGV[1] and ARGV[2] or '0', {}
local changed =
  redis.call('ZRANGEBYSCORE', changes, '(' .. number, '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[4])
for i = 1, #changed, 2 do
  values[#values + 1] = string.match(redis.call('HGET', rows, changed[i]), ' (.*)')
  number = changed[i + 1]
end
return { epoch, number, values }
