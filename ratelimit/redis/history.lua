-- Keeps one minute's traffic: a list of summaries, which _history.py makes and adds up.
local summaries, writers = KEYS[1], KEYS[2]

-- Put one summary in place of the first few, unless somebody else has done so since they were read.
if ARGV[1] == 'merge' then
  local first, count, merged = ARGV[2], tonumber(ARGV[3]), ARGV[4]
  if redis.call('LINDEX', summaries, 0) == first and redis.call('LLEN', summaries) >= count then
    redis.call('LTRIM', summaries, count - 1, -1)
    redis.call('LSET', summaries, 0, merged)
  end
  return 0
end

-- A writer numbers its summaries, so one whose reply was lost can be sent again. Returns the list's length.
local writer, number, milliseconds, summary = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
if number <= tonumber(redis.call('HGET', writers, writer) or 0) then return 0 end
local length = redis.call('RPUSH', summaries, summary)
local deadline = string.format('%d', redis.call('TIME')[1] * 1000 + milliseconds)
redis.call('PEXPIREAT', summaries, deadline)
redis.call('HSET', writers, writer, number)
redis.call('PEXPIREAT', writers, deadline)
return length
