#include "tier/evict/evict.h"

static int64_t order_at(const struct ucm_heap *heap, uint32_t place)
{
    return heap->nodes[heap->items[place]].order;
}

static void put(const struct ucm_heap *heap, uint32_t place, uint32_t item)
{
    heap->items[place] = item;
    heap->nodes[item].place = place;
}

/* Moves the hole at `place` up or down until `item` fits it. */
static void sift(const struct ucm_heap *heap, uint32_t place, uint32_t item)
{
    int64_t order = heap->nodes[item].order;
    for (; place > 0 && order_at(heap, (place - 1) / 2) > order; place = (place - 1) / 2)
        put(heap, place, heap->items[(place - 1) / 2]);
    for (uint32_t child; (child = 2 * place + 1) < *heap->count; place = child) {
        if (child + 1 < *heap->count && order_at(heap, child + 1) < order_at(heap, child))
            child++;
        if (order_at(heap, child) >= order)
            break;
        put(heap, place, heap->items[child]);
    }
    put(heap, place, item);
}

void ucm_heap_push(const struct ucm_heap *heap, uint32_t item, int64_t order)
{
    heap->nodes[item].order = order;
    sift(heap, (*heap->count)++, item);
}

void ucm_heap_remove(const struct ucm_heap *heap, uint32_t item)
{
    uint32_t last = heap->items[--*heap->count];
    if (last != item)
        sift(heap, heap->nodes[item].place, last);
}

int64_t ucm_heap_keep_highest(const struct ucm_heap *heap, uint32_t most, int64_t order)
{
    uint32_t item = *heap->count;
    if (item == most) {
        item = ucm_heap_first(heap);
        if (heap->nodes[item].order >= order)
            return -1;
        ucm_heap_remove(heap, item);
    }
    ucm_heap_push(heap, item, order);
    return item;
}

/* Each removal frees the heap's last place, which makes this a heapsort. */
uint32_t ucm_heap_sort(const struct ucm_heap *heap)
{
    uint32_t count = *heap->count;
    while (*heap->count > 0) {
        uint32_t lowest = ucm_heap_first(heap);
        ucm_heap_remove(heap, lowest);
        heap->items[*heap->count] = lowest;
    }
    return count;
}
